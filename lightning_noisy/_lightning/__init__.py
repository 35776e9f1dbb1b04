"""The adapter between Lightning and the engine, and the two base classes that attach it."""

from lightning_noisy._lightning._adapter import find_adapter
from lightning_noisy._lightning._audit_model import audit_model
from lightning_noisy._lightning._callback import ObjectiveCallback
from lightning_noisy._lightning._cli import lightning_cli
from lightning_noisy._lightning._evaluations import FIT_VALIDATION, Evaluated, follow_evaluations, warning_instead
from lightning_noisy._lightning._hooks import keep_hooks, kept
from lightning_noisy._lightning._internals import take_child_processes, unwrap_fabric_loader
from lightning_noisy._lightning._module import NoisyClassifier
from lightning_noisy._lightning._pass_audit import read_ids, row_ids
