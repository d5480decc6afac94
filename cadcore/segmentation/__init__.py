"""Nodule segmentation from a seed point, manual mask editing, and measurement of a mask.

`point_segmenter.PointSegmenter.segment_near` is the entry point for segmentation, and
`measurements.measure_nodule` gives volume, diameters and composition. Lung, lobe and airway
segmentation is in `cadcore.anatomy`.
"""
