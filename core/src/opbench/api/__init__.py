"""The functions that commands and programs call."""
