"""Pretraining and meta-training: one loop, and the objectives that it runs."""
