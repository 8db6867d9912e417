"""Kernel files as ops and implementations. Other plugins may use what a module lists in `__all__`."""
