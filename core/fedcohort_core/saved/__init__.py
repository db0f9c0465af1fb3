"""A trained model on disk, and as an ONNX graph."""
