"""The ONNX graphs, their cache, and the back end that runs them."""
