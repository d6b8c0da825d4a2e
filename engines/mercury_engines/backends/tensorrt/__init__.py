"""Compiles the ONNX graphs into TensorRT plans (serialised engines), caches them, and runs them."""
