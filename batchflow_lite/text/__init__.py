"""Tokenizing text and padding sequences, on plain arrays."""
