"""Inputs, checks and timing: the only part of the core that imports torch."""
