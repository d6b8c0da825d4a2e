"""Chooses a precision for each weight, and rounds to it with calibration data."""
