"""Evaluation protocols and the files that define them."""
