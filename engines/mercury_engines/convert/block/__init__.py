"""Trains an autoregressive model into a block diffusion decoder, on a teacher's answers."""
