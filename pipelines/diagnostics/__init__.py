"""Measuring and checking a machine: bench, tune, plan and doctor."""
