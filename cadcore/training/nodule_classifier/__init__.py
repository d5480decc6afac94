"""Training of the nodule classifier, which rejects seed points on vessels and walls."""
