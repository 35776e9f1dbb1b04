"""Stored data of every earlier format, converted once as it is loaded."""
