"""Methods that attach to any Trainer, a file each, written with public names only. Import them from the package."""
