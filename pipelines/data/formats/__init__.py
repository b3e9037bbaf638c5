"""The formats of training sets on disk, and their indexes."""
