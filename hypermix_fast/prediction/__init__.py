"""Labelling images from one support set, as one of its classes or as unknown. Nothing here needs torch."""
