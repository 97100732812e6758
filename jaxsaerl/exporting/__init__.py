"""A saved policy as an ONNX model, which runs without JAX."""
