"""The decoding methods, which turn forward passes into final tokens."""
