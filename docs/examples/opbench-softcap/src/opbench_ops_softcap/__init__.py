"""Soft-capping for opbench. Only `op` imports torch, since reports must work without it."""
