"""The back ends that run forward passes: native CPU kernels, ONNX Runtime, torch and TensorRT."""
