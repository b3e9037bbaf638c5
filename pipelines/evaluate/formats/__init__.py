"""The files that define benchmarks."""
