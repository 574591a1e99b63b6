"""The torch engine's fast paths for a GPU. Each also runs on CPU tensors, which is how it is tested."""
