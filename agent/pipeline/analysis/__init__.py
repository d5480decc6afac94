"""The analysis step: measures a study, builds its findings and renders a revision."""
