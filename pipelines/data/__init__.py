"""Face data sets on disk, and the loaders that turn them into batches."""
