"""The base of every callback."""

from typing import Any

from lightning.pytorch import Callback

from lightning_noisy._lightning._adapter import attach
from lightning_noisy._lightning._hooks import keep_hooks, kept
from lightning_noisy._lightning._spawn import Returnable
from lightning_noisy.core import IdSource, ObjectiveMethod, Unpack, bookkeeping, load_method, progress_of, save_method
from lightning_noisy.losses import LossFunction

# Where the state goes if a subclass's state_dict leaves it out.
_STATE_KEY = "lightning_noisy"


class ObjectiveCallback(ObjectiveMethod, Returnable, Callback):
    """Override the decisions that your method makes about an example; the rest is done for you.

    Attached callbacks form one objective in the order target, loss, weight, penalty, whatever their
    order in the list. A decision may run once per network, so it must not change state: do that in
    :meth:`observe`. Returning ``None`` leaves the decision alone for this step.

    The arguments are needed only where a module or batch is unusual. Given to one callback, they
    serve all.

    Args:
        unpack: From a batch to ``(inputs, labels)``.
        logits: The name of the submodule whose output is the logits. Callbacks that name different ones each follow
            their own head.
        classification_term: From ``(logits, labels)`` to the part of your loss that the objective
            replaces whole. Without it, each row keeps the weight that your loss gives it.
        ids: Where the sampler cannot tell, as in a stream: where the batch holds each example's number, as
            a key, a position or a function of the batch. A dict's ``index``, ``idx`` or ``id`` is found unasked.
        num_examples: How many such numbers there are, over all ranks. Default: the dataset's length.
    """

    # Whether the state is only that of a checkpoint read by validate, test or predict, which the next may replace.
    _only_read = False

    def __init__(
        self,
        *,
        unpack: Unpack | None = None,
        logits: str | None = None,
        classification_term: LossFunction | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__()
        options = bookkeeping(self).options
        options.unpack = unpack
        options.logits = logits
        options.classification_term = classification_term
        options.ids = ids
        options.num_examples = num_examples

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_hooks(cls, ObjectiveCallback)

    @property
    def state_key(self) -> str:
        return type(self).__qualname__ + self.head_key

    @property
    def head_key(self) -> str:
        """Ends ``state_key``, to tell apart the callbacks of several heads. In a fit with one head it is empty."""
        record = bookkeeping(self)
        head = None if record.only_head else record.options.logits
        return repr({"logits": head}) if head else ""

    @kept
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        attach(trainer, stage)
        self._only_read &= stage != "fit"

    @kept
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            return
        if self._only_read or "begun" not in progress_of(self):
            self._only_read = True
        else:
            # validate(ckpt_path="best") asks for earlier weights, not an earlier audit. Lightning skips an empty state.
            checkpoint["callbacks"][self.state_key] = {}

    def state_dict(self) -> dict[str, Any]:
        return save_method(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_method(self, state_dict.get(_STATE_KEY, state_dict))

    def _add_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return {**(state_dict or {}), _STATE_KEY: save_method(self)}

    def _load_any_state(self, _: None, state_dict: dict[str, Any]) -> None:
        if _STATE_KEY in state_dict or {"format_version", "progress"} <= state_dict.keys():
            ObjectiveCallback.load_state_dict(self, state_dict)

    state_dict = kept(state_dict, _add_state)
    load_state_dict = kept(load_state_dict, _load_any_state)
