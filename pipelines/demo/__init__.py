"""Synthetic data sets, and the demo that runs every stage."""
