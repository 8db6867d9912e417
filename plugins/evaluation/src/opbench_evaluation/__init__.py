"""Generates and scores machine-written kernels. See docs/evaluation.md and docs/generate.md."""
