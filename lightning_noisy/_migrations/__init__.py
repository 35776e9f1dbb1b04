"""Stored data of every earlier format, converted once as it is loaded."""

from lightning_noisy._migrations._runs import new_run_record, stamp_model, upgrade_model, upgrade_run_record
from lightning_noisy._migrations._state import STATE_FORMAT, convert_state
