"""Figures and a summary of finished model runs."""
