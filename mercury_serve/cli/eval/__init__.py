"""`mercury eval`."""
