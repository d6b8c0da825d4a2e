"""Quantises a model: chooses a precision for each weight, and rounds to it using calibration data."""
