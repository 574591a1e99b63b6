"""Exported models in ONNX Runtime. Nothing here imports torch or onnx."""
