"""Batch scripts for SLURM, which requeue their job when it is stopped."""
