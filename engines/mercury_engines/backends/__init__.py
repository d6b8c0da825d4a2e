"""Where the decoder runs: one interface over our own kernels, ONNX Runtime, torch and TensorRT."""
