"""Segments the heart, the aorta and the domes of the diaphragm."""
