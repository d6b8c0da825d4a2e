"""One module for each API. `table` gives each its path."""
