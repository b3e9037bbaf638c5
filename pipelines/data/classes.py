"""Which class each identity of several training sets becomes."""

from collections.abc import Sequence

import numpy as np

from ..runtime.errors import InputError
from .formats.interface import Source
from .photos.names import plain_name
from .photos.reading import Reading

LEFT_OUT = -1


def first_namesakes(
    sources: Sequence[Source], excluded: Sequence[list[int]], reading: Reading
) -> list[np.ndarray]:
    """Return for each set's identities the one whose class they join: mostly their own, or `LEFT_OUT`.

    Identities are counted through all sets. Within one, names that print alike are one person. Between
    sets `reading.same_names` decides, and numbers are not names.
    """
    compares_sets = len(sources) > 1 and reading.same_names != "separate" and not reading.unlabelled
    found, start, earlier = [], 0, dict[str, tuple[int, Source]]()
    for source, left_out in zip(sources, excluded, strict=True):
        joins = np.arange(start, start + len(source.index.identities))
        joins[left_out] = LEFT_OUT
        compares_own, own = not (source.has_stored_labels or reading.as_first_release), dict[str, int]()
        names = source.names() if (compares_own or compares_sets) and source.has_names() else ()
        for label, name in enumerate(map(plain_name, names)):
            if joins[label] == LEFT_OUT:
                continue
            if compares_sets and name in earlier and not name.isdecimal():
                joins[label], other = earlier[name]
                if not reading.same_names:
                    raise InputError(
                        f"data.train: {name!r} is in both {other.path} and {source.path}. If one name is one "
                        "person, set data.same_names=join. If it is not, set data.same_names=separate."
                    )
            first = own.setdefault(name, int(joins[label]))
            joins[label] = first if compares_own else joins[label]
        earlier |= {name: (first, source) for name, first in own.items()} if compares_sets else {}
        found.append(joins)
        start += len(joins)
    return found
