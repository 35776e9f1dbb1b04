"""Stand-ins for thirty public LightningModules, listed in ``public/SOURCES.md``, with a quarter of the labels wrong."""

import pytest
import torch
from helpers import trainer, weights
from public import SHAPES
from public.common import EPOCHS

import lightning_noisy as ln

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
]
# The refusal with no argument, and the arguments that it asks for.
NEEDS_ARGUMENTS = {"sctab": ("num_examples=", {"num_examples": 600})}
NO_ROBUST_TRAINING = {"happywhale": "margin"}
REFUSED = {"passt": "mixes or alters labels at random"}


def fit(name, *callbacks, epochs=EPOCHS):
    shape = SHAPES[name](0.25)
    flags = dict(shape.flags)
    trainer(*callbacks, *flags.pop("callbacks", ()), max_epochs=epochs, **flags).fit(shape.module, **shape.fit)
    return shape


def test_nine_in_ten_need_no_argument():
    assert len(SHAPES) == 30
    assert len(SHAPES.keys() - {*NEEDS_ARGUMENTS, *NO_ROBUST_TRAINING, *REFUSED}) >= 27


@pytest.mark.parametrize("name", sorted(SHAPES.keys() - REFUSED.keys()))
def test_the_audit_ranks_the_wrong_labels_first_and_robust_training_does_no_harm(name):
    audit = ln.LabelAuditCallback(**(options := NEEDS_ARGUMENTS.get(name, (None, {}))[1]))
    assert torch.equal(weights(fit(name, audit, epochs=2).module), weights(fit(name, epochs=2).module))
    audited = fit(name, audit)
    wrong = (audited.wrong & (audit.result.labels != -100)).flatten()
    assert wrong[audit.result.scores.flatten().topk(int(wrong.sum())).indices].float().mean() > 0.8
    if name not in NO_ROBUST_TRAINING:
        assert fit(name, ln.RobustTrainingCallback(**options)).accuracy() >= audited.accuracy() - 0.02


@pytest.mark.parametrize(
    ("name", "message"), ({k: v[0] for k, v in NEEDS_ARGUMENTS.items()} | NO_ROBUST_TRAINING | REFUSED).items()
)
def test_the_others_are_told_why(name, message):
    with pytest.raises(ValueError, match=message):
        fit(name, ln.RobustTrainingCallback(), epochs=3)
