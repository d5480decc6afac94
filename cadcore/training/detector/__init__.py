"""Training of the detector: candidate generator, candidate classifier and mass detector."""
