"""Label-noise cleaning: outliers, duplicates, split identities and overlap with benchmarks."""
