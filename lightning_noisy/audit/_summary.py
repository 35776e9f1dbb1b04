"""An audit in three plain sentences: how bad the labels are, how sure that is, and what to do next."""

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._result import LabelAudit

# Below this share of wrong labels, a review has little left to give.
_FEW = 0.05
#: With fewer examples checked at random, the spot check is the next step.
ENOUGH_CHECKED = 30


def how_bad(audit: LabelAudit) -> str:
    total = int((audit.labels != NO_LABEL).sum())
    amount = "under 0.1%" if audit.noise_rate < 0.001 else f"about {percent(audit.noise_rate)}"
    share = f"{amount} of the {total:,} labels"
    if audit._corrected:
        before = percent(audit.noise_rate + audit._corrected / total)
        share += f" ({before} before {audit._corrected:,} were corrected)"
    if audit.num_verified or audit._counted:
        return f"{share.capitalize()} are wrong."
    return f"Judged by consistency alone, {share} look wrong."


def how_sure(audit: LabelAudit) -> str:
    span = " to ".join(map(percent, audit.noise_interval))
    if audit.num_verified:
        return f"This rests on {audit.num_verified:,} labels checked at random: the 95% confidence interval is {span}."
    if audit._counted:
        return f"This is counted on the {audit._counted:,} rows with a true label: if those are random, it is {span}."
    return (
        f"No random sample has been checked, so {span} is only a plausible range: mistakes that follow a rule, or "
        "that most labellers share, do not show in it."
    )


def what_next(audit: LabelAudit) -> tuple[str, str]:
    """The sentence, and the queue that it means."""
    if audit.num_verified < ENOUGH_CHECKED:
        return (
            "Next, do the spot check of random examples: it measures the true share, and teaches the model.",
            "spot check",
        )
    if audit.noise_interval[1] < _FEW:
        return "Little is left to fix; if every label matters, look through the suspects.", "suspects"
    return "Next, decide about the examples worth reviewing, and train again with your decisions.", "worth reviewing"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"
