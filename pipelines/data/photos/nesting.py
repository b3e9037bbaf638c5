"""Which folders of a path name the identity, and whether that looks like the wrong level."""

from collections import Counter
from pathlib import Path

MAX_PERSON_DEPTH = 16
NESTED_SHARE = 0.25


def person_of(path: str, depth: int) -> str:
    """Return the first `depth` folders of a relative path, or nothing if the file lies above them."""
    *folders, _ = path.split("/", depth)
    return "/".join(folders) if len(folders) == depth else ""


class Nesting:
    """Detects that people's folders lie deeper than assumed. It sees each image, in constant memory."""

    def __init__(self, root: Path, depth: int) -> None:
        self._root, self._depth = root, depth
        self._images_by_depth = Counter[int]()
        self._folder = self._person = ""
        self._people = self._subfolders = 0
        self._most_divided = 0, ""

    def add(self, path: str) -> None:
        """Count an image by its path below the root."""
        if (depth := path.count("/")) < self._depth:
            return
        self._images_by_depth[depth] += 1
        if (folder := path.rpartition("/")[0]) == self._folder:
            return
        if (person := person_of(path, self._depth)) != self._person:
            self._person, self._people, self._subfolders = person, self._people + 1, 0
        self._folder = folder
        self._subfolders += depth > self._depth
        if self._subfolders > self._most_divided[0]:
            self._most_divided = self._subfolders, folder

    def doubt(self) -> str | None:
        """Return why the level looks wrong, if it does. The text is to follow the root's name and a colon."""
        deeper = self._images_by_depth.copy()
        del deeper[self._depth]
        subfolders, example = self._most_divided
        if subfolders < 2 or deeper.total() < NESTED_SHARE * self._images_by_depth.total():
            return None
        ((depth, _),) = deeper.most_common(1)
        folder = self._root / example
        return (
            f"is read as {self._people:,} identities, but {deeper.total():,} of its "
            f"{self._images_by_depth.total():,} images lie in folders further down, such as {folder}. "
            f"If each of those is one identity, give {folder.parent} instead, or take them all with "
            f"--person-depth {depth} (in a config, data.person_depth={depth})"
        )
