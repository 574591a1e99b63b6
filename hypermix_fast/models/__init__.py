"""Backbones, heads, the HyperMix model, and its files."""
