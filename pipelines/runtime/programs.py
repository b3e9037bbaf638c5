"""Asking other programs, such as SLURM's, whose absence or silence is no error."""

import subprocess


def output_of(*command: str, seconds: float = 30) -> str:
    """Return what a program prints, or nothing if it is missing, fails or takes too long."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout
