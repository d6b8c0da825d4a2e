"""Exports a model as ONNX graphs, and runs them on ONNX Runtime. TensorRT compiles the same export."""
