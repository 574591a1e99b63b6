"""Few-shot image classification that can also answer "none of these"."""
