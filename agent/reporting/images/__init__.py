"""Renders CT sections, thumbnails and secondary captures with Pillow."""
