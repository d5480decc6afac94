"""Chest anatomy from a whole scan, by classical image processing: lungs, airways, lobes and mediastinum.

`chest_anatomy.segment_chest` is the entry point. From its result, `lobes.locate_nodule` gives a
nodule's location, `emphysema.measure_emphysema` the emphysema index, and
`structures.classify_structure` the normal structure at a position.
"""
