"""``python -m lightning_noisy`` is the ``lightning-noisy`` command."""

from lightning_noisy.app.cli import main

if __name__ == "__main__":
    main()
