"""How an open block becomes tokens."""
