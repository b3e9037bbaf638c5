"""Embedding networks behind one registry."""
