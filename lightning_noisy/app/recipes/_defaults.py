"""Defaults that ``--help`` shows, and so must have without loading torch."""

EPOCHS = 40
# An epoch of the digits is ten steps, and plain training needs about a thousand to memorise their wrong labels.
DEMO_EPOCHS = 120
FINE_TUNING_EPOCHS, FINE_TUNING_BATCH = 3, 32
