"""The text on both sides of the engine: templates, tokenising, grammars, stop strings and filters."""
