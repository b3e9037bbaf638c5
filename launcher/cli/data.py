"""The commands on sets of crops: `svface inspect` and `svface pack`."""

from pathlib import Path
from typing import Annotated

import typer

from ...pipelines.data.photos.reading import Reading
from ...pipelines.runtime.errors import InputError
from ..entry_points import plain
from .options import AsJson, Images, PersonDepth
from .output import listed, show, stdout_kept_clean


def inspect(
    data: Annotated[
        Path, typer.Argument(help="One folder per identity, a list, RecordIO, WebDataset tars or Parquet.")
    ],
    images: Images = None,
    as_json: AsJson = False,
    person_depth: PersonDepth = None,
) -> None:
    """Check every record of a data set."""
    with stdout_kept_clean():
        from ...pipelines.prepare.inspect import inspect_data

        found = inspect_data(data, Reading(person_depth, images))
    sizes = ", ".join(f"{size} ({count:,})" for size, count in found.sizes.items())
    summary = (
        f"{found.images:,} usable images of {found.identities:,} identities",
        f"Sizes: {sizes or 'none'}",
    )
    show(plain(found), as_json, *summary, *listed("Problems", found.problems))
    if not found.images:
        raise InputError(f"{data}: has no usable image. Correct the problems above, or copy the set again.")


def pack(
    folder: Annotated[
        Path,
        typer.Argument(
            help="One folder of crops per identity, a list, WebDataset tars, Parquet, or a set from `align`. "
            "For a .bin, a pair list."
        ),
    ],
    out: Annotated[Path, typer.Argument(help="A new folder for the RecordIO set, or a new .bin file.")],
    images: Images = None,
    as_json: AsJson = False,
    person_depth: PersonDepth = None,
) -> None:
    """Pack aligned crops into one train.rec, train.idx and property, or a list's pairs into a .bin."""
    if out.suffix.lower() == ".bin":
        from ...pipelines.prepare.pack_pairs import pack_pairs

        pairs = pack_pairs(folder, out, images)
        show(plain(pairs), as_json, f"Packed {pairs.pairs:,} pairs of {pairs.images:,} images into {out}")
        return
    with stdout_kept_clean():
        from ...pipelines.prepare.pack import pack

        packed = pack(folder, out, Reading(person_depth, images))
    summary = f"Packed {packed.images:,} images of {packed.identities:,} identities into {out}"
    show(plain(packed), as_json, summary, *listed("Skipped", packed.skipped))
