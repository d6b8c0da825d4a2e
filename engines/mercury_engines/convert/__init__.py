"""Converts an autoregressive checkpoint by training a diffusion denoiser that drafts tokens for it."""
