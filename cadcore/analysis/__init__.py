"""Measures a study (`study_measurement`), and builds its findings (`findings_builder`)."""
