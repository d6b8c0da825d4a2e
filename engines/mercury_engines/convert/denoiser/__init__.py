"""Trains a small denoiser that drafts for a frozen model."""
