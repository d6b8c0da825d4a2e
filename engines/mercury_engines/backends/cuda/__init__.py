"""What the GPU back ends share, and the torch back end on CUDA."""
