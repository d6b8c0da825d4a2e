"""Where the decoder runs: one interface over torch and ONNX Runtime."""
