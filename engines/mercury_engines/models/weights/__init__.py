"""Reads weights in each format that they are stored in."""
