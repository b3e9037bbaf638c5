"""The hidden files that mark a folder as one that `svface pack` wrote."""

import json
from pathlib import Path
from typing import Literal

VERSION = 1
PACKED = ".packed.json"
FOLDER_SOURCES = ".sources.csv"
"""For plain folders: each `file` that svface wrote, and the `path` of its photo."""


def mark_packed(folder: Path, layout: Literal["recordio", "folders"]) -> None:
    (folder / PACKED).write_text(json.dumps({"version": VERSION, "layout": layout}))
