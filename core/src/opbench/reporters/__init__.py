"""The built-in ways to show results."""
