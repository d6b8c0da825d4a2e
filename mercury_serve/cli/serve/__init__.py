"""`mercury serve`."""
