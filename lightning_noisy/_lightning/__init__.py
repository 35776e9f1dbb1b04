"""The adapter between Lightning and the engine, and the two base classes that attach it."""
