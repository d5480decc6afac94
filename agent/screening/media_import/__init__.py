"""Imports external priors from portable media, as in IHE PDI and IRWF."""
