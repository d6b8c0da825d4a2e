"""The torch back end on CUDA, and the input packing and CUDA graphs that it shares with TensorRT."""
