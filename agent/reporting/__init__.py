"""Presents findings as text, images, charts and public JSON. It computes no clinical value."""
