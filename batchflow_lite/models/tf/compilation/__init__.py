"""Tracing a step, and turning it into a compiled program."""
