"""Checkpoints: their format, how they are written, and which of them a run keeps."""
