"""The int8 back end for x86 processors: the decoder as a list of instructions for our own kernels."""
