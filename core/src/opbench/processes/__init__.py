"""Child processes that start quickly and die with whoever started them."""
