"""The torch engine's fast paths. Those for a GPU also run on CPU tensors, which is how they are tested."""
