"""Evaluation of a model on each benchmark, from its files to its results."""
