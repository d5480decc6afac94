"""The priors step: queries archives and retrieves studies."""
