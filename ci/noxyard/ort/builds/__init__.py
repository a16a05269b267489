"""Building ONNX Runtime from a checkout."""
