"""Which folders of a path name the identity, and whether that looks like the wrong level."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

MAX_PERSON_DEPTH = 16
NESTED_SHARE = 0.25


def person_of(path: str, depth: int) -> str:
    """Return the first `depth` folders of a relative path, or nothing if the file lies above them."""
    *folders, _ = path.split("/", depth)
    return "/".join(folders) if len(folders) == depth else ""


def doubt_of_depth(root: Path, paths: Iterable[str], depth: int) -> str | None:
    """Return why people's folders seem to lie deeper than `depth`, if they do, to follow `root` and a colon.

    `paths` are those of the images below `root`, in the order of a walk. They are read in constant memory.
    """
    deeper, images, people, most_subfolders, example = Counter[int](), 0, 0, 0, root
    folders = groupby(path.rpartition("/")[0] for path in paths if path.count("/") >= depth)
    for _, own in groupby(folders, lambda run: run[0].split("/")[:depth]):
        people, subfolders = people + 1, 0
        for folder, files in own:
            images += (count := sum(1 for _ in files))
            if (level := folder.count("/") + 1) > depth:
                deeper[level] += count
                if (subfolders := subfolders + 1) > most_subfolders:
                    most_subfolders, example = subfolders, root / folder
    if most_subfolders < 2 or deeper.total() < NESTED_SHARE * images:
        return None
    ((level, _),) = deeper.most_common(1)
    return (
        f"is read as {people:,} identities, but {deeper.total():,} of its {images:,} images lie in folders "
        f"further down, such as {example}. If each of those is one identity, give {example.parent} instead, "
        f"or take them all with --person-depth {level} (in a config, data.person_depth={level})"
    )
