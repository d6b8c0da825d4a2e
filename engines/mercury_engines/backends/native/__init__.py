"""The int8 back end for x86 processors. It records the decoder as a program that our own C kernels run."""
