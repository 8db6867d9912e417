"""Frozen records shared by every part. Nothing here imports torch."""
