"""Evaluation: the files that define each benchmark, its scores, and its run on a model or a detector."""
