"""Turning a step into a compiled program."""
