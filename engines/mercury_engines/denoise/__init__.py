"""The decoding methods, which turn forward passes into final tokens, and the sampler that they share."""
