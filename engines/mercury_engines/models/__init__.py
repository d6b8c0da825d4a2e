"""A checkpoint becomes one decoder; a family is a row of switches."""
