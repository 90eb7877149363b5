"""Segmenting one nodule."""
