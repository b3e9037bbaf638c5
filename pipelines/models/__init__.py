"""Backbones (embedding networks): their settings, their registry and their model files."""
