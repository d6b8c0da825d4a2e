"""What the writer and the readers of an ONNX build agree on. It imports neither's library."""

GRAPH_VERSION = 2
"""Raise this when the exported graphs change, so that older builds are ignored."""
WEIGHTS_FILE = "weights.bin"
