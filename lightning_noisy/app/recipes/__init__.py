"""The methods and defaults that the command offers. ``--help`` reads them, so nothing here loads torch."""

from lightning_noisy.app.recipes._defaults import DEMO_EPOCHS, EPOCHS, FINE_TUNING_BATCH, FINE_TUNING_EPOCHS
from lightning_noisy.app.recipes._recipes import METHODS, PLAIN, Recipe, spec
