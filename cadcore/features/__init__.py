"""Radiomic features of a nodule and the lung around it, with one module for each family.

`size.build_feature_window` prepares a nodule, and `catalogue.compute_features` computes features
by name. Trained models depend on them, so a released feature's name and definition never change.
"""
