"""How long this job's SLURM allocation lasts."""

import os
import re
import time

from .programs import output_of

SIGNAL_VARIABLE = "SVFACE_SIGNAL_SECONDS"  # the script of `svface submit` sets it
SQUEUE_SECONDS = 10


def slurm_seconds(text: str) -> int | None:
    """Parse a duration as SLURM writes it, such as 30, 1:30:00 or 2-12. Return None for any other text."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def allocation_end() -> int | None:
    """Return the Unix time at which this job's allocation ends, which SLURM states from 23.02 on."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end) if end.isdecimal() else None


def seconds_in_allocation() -> float | None:
    """Return the seconds until SLURM tells this job to stop, or None if no limit is known."""
    end, notice = allocation_end(), os.environ.get(SIGNAL_VARIABLE, "")
    left = _ask_squeue() if end is None else end - time.time()
    return None if left is None else left - (int(notice) if notice.isdecimal() else 0)


def _ask_squeue() -> int | None:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    listed = output_of("squeue", "--noheader", f"--jobs={job}", "--format=%A %L", seconds=SQUEUE_SECONDS)
    left = dict(line.partition(" ")[::2] for line in listed.splitlines())  # an array's id lists all members
    return slurm_seconds(left.get(job, ""))
