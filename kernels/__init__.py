"""Triton kernels and their launchers. They know tensors, not models."""
