"""Hands jobs to workers, and replaces the workers that die."""
