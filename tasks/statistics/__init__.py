"""Normalisation, masks and climatology of the training data."""
