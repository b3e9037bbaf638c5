"""Distributed face alignment, from photos to aligned crops."""
