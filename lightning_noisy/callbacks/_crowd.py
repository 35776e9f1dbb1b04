"""Training on every annotator's answer, or on labelling rules (docs/crowds.md)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_noisy.audit import CrowdAudit, as_names
from lightning_noisy.callbacks._auditing import AuditingCallback
from lightning_noisy.callbacks._robust_training import RobustTrainingCallback
from lightning_noisy.core import IdSource, Unpack
from lightning_noisy.losses import LossFunction
from lightning_noisy.parts import CrowdPosterior


class CrowdCallback(AuditingCallback, RobustTrainingCallback):
    """Learn the model and the annotators' reliability together. Use it in place of :class:`RobustTrainingCallback`.

    Answers are looked up by example, so the module and its batches stay as they are. A batch's own labels may be one
    answer, the majority or a placeholder. Rows with no answer, or whose own label is ``-100``, are not trained on.

    Args:
        answers: As for :func:`aggregate_labels`. A task is a position in the training dataset; or, if the answers
            reach beyond a ``Subset``, in the dataset beneath it. Default: the ``answers`` of the data module.
        rules: Whether the workers are labelling rules.
        class_names: The classes in the order of the network's outputs, if the answers are names. Default: sorted.
        items: The task of each row, if tasks are names.
        out: A folder for the result's files, as for :class:`LabelAuditCallback`, and ``reliability.csv``.
        strength: This and the arguments after it are those of :class:`RobustTrainingCallback`.
    """

    takes_tags = False
    posterior: CrowdPosterior

    def __init__(
        self,
        answers: Any = None,
        rules: bool = False,
        *,
        class_names: Sequence[str] | None = None,
        items: Any = None,
        out: str | Path | None = None,
        strength: float = 3.0,
        average_weights: bool = True,
        verified: Any = None,
        reviewed: Any = None,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__(
            strength=strength,
            average_weights=average_weights,
            unpack=unpack,
            logits=logits,
            classification_term=classification_term,
            ids=ids,
            num_examples=num_examples,
        )
        self.share_checked(verified, reviewed, None if class_names is None else as_names(class_names))
        self.posterior = CrowdPosterior(answers, rules, class_names, items, self.strength / 2).saved_as("posterior")
        self._set_folder(out)

    @property
    def result(self) -> CrowdAudit:
        """The consensus and the annotators' record so far, for the rows of the training dataset."""
        return super().result

    def _work_out(self) -> CrowdAudit | None:
        return self.posterior.result

    def _why_no_audit(self) -> str:
        return "There is no result yet: fit first, or call aggregate_labels for the answers alone."
