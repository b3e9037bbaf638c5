"""What the studies of training share: running svface, scoring a model, and a table's cell."""

import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

FAR = 1e-3


def svface(*words: object, **options: Any) -> dict[str, Any]:
    """Run the command and return its JSON, or exit with its message."""
    command = [sys.executable, "-P", "-m", "svface.launcher", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    return json.loads(done.stdout) if not done.returncode else sys.exit(done.stderr)


def kept(file: Path, compute: Callable[[], Any]) -> Any:
    """Return what a JSON file holds, after computing it if the file is missing. So a study resumes."""
    if not file.exists():
        file.write_text(json.dumps(compute()))
    return json.loads(file.read_text())


def read_people(folder: Path) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the RGB crops of a folder per person, and a label for each."""
    paths = sorted(folder.glob("*/*.jpg"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths], labels


def true_accept_rate(probes: np.ndarray, gallery: np.ndarray, labels: np.ndarray) -> float:
    """Return the TAR at `FAR` over all pairs of a set, given one or two unit embeddings of each image."""
    pairs = np.triu_indices(len(labels), 1)
    scores, is_genuine = (probes @ gallery.T)[pairs], labels[pairs[0]] == labels[pairs[1]]
    impostors = np.sort(scores[~is_genuine])[::-1]
    return float(np.mean(scores[is_genuine] > impostors[math.floor(FAR * len(impostors))]))


def cell(values: Sequence[float], digits: int = 3) -> str:
    """Return the mean and, of several values, the standard deviation."""
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"
