"""Eigenvalues, traces and densities of a symmetric matrix known only by its products."""
