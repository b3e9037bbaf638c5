"""`submit --sweep`: the combinations of values to train, and the name of each one's run folder."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Sequence

from ...pipelines.runtime.config import overridden
from ...pipelines.runtime.errors import InputError

MOST_MEMBERS = 1000  # SLURM's default MaxArraySize
LONGEST_NAME = 200  # bytes, where file systems allow 255


def combinations(sweeps: Sequence[str], overrides: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each member's overrides, for flags such as `train.lr=0.1,0.2`. The last flag varies fastest."""
    taken, axes = {key for key, _ in overridden(overrides)}, []
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        key, values = key.strip(), _split(text)
        if not key or not all(values) or len(set(values)) < len(values):
            raise InputError(
                f"--sweep: {sweep!r} is not valid. Give a key and different values, as in train.lr=0.1,0.2."
            )
        if key == "out":
            raise InputError("--sweep: each member gets its own folder below `out`. Give that one value.")
        if key in taken:
            raise InputError(f"--sweep: {key} is given twice. Keep it in one place.")
        taken.add(key)
        axes.append([f"{key}={value}" for value in values])
    if (count := math.prod(map(len, axes))) > MOST_MEMBERS:
        raise InputError(
            f"--sweep: {count:,} runs are over the limit of {MOST_MEMBERS:,}. Give fewer values."
        )
    return list(itertools.product(*axes))


def folder_name(overrides: Sequence[str]) -> str:
    """Return a name such as `train.lr=0.1,seed=2`. Other characters are escaped as in a URL."""

    def escaped(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in os.fsencode(found[0]))

    pairs = (override.split("=", 1) for override in overrides)
    name = ",".join("=".join(re.sub(r"[^\w.+-]", escaped, part) for part in pair) for pair in pairs)
    if len(whole := name.encode()) <= LONGEST_NAME:
        return name
    return f"{whole[: LONGEST_NAME - 13].decode(errors='ignore')}~{hashlib.sha256(whole).hexdigest()[:12]}"


def _split(text: str) -> list[str]:
    """Split at the commas outside brackets and braces, so that a value may be a list or a section."""
    values, depth = [""], 0
    for character in text:
        depth = max(0, depth + (character in "[{") - (character in "]}"))
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]
