"""Writing a model as ONNX graphs. `engines.onnx` runs them."""
