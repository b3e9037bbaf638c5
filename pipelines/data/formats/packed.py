"""What `svface pack` adds to a set: the hidden files that mark it as svface's, and its folders' names."""

import json
import re
from pathlib import Path
from typing import Literal

from ..photos.folders import HOUSEKEEPING

VERSION = 1
PACKED = ".packed.json"
FOLDER_SOURCES = ".sources.csv"
"""For plain folders: each `file` that svface wrote, and the `path` of its photo."""


def folder_name(person: str) -> str:
    """Return a person's name as that of one folder which listings do not pass over, escaped as in a URL."""
    is_passed_over = person in {*HOUSEKEEPING, "__MACOSX"}
    return re.sub(r"^." if is_passed_over else r"^\.|[%/\0]", lambda match: f"%{ord(match[0]):02X}", person)


def mark_packed(folder: Path, layout: Literal["recordio", "folders"]) -> None:
    (folder / PACKED).write_text(json.dumps({"version": VERSION, "layout": layout}))
