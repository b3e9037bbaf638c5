"""Embedding networks: their settings, their registry and their files."""
