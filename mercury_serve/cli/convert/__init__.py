"""`mercury convert`."""
