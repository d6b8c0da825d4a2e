"""Compiles the ONNX graphs into TensorRT plans, keeps them, and runs them."""
