"""`mercury chat`."""
