"""Labelling images from one support set. Nothing here needs torch."""
