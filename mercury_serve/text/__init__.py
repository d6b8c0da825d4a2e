"""Chat templates, tokenising, and where an answer ends."""
