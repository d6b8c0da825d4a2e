"""What torch and TensorRT share on a GPU: packed inputs and CUDA graphs."""
