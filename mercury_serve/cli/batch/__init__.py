"""`mercury batch`."""
