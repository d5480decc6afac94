"""Radiologist review: the reading queue, decisions and mask edits."""
