"""Nodule detection (CADe) in a whole scan, without seeds.

`detector.Detector.detect` generates candidates and scores each with a classifier, for false
positive reduction. `mass_detector` adds candidates for masses. `postprocessing` filters the
segmented candidates by the threshold of an operating point.
"""
