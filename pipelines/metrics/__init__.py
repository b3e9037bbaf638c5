"""Scores from embeddings: cosines in tiles, ROC curves and verification accuracy."""
