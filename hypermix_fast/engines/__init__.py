"""What runs a model for evaluation and prediction: torch, or ONNX Runtime."""
