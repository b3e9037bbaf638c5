"""The commands on sets of crops: `svface inspect` and `svface pack`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from ...pipelines.data.photos.reading import Reading
from ...pipelines.runtime.errors import InputError
from ..distributed.launch import launch
from ..entry_points import on_main, scan
from .options import Images, Nproc, PersonDepth
from .output import Printout, listed

SETS_HELP = (
    "One or more sets: one folder of crops per identity, a list, RecordIO, WebDataset tars or Parquet."
)
SameNames = Annotated[
    Literal["join", "separate"] | None, typer.Option(help="Whether one name in several sets is one person.")
]


def inspect(
    data: Annotated[list[Path], typer.Argument(help=SETS_HELP)],
    images: Images = None,
    person_depth: PersonDepth = None,
    same_names: SameNames = None,
    nproc: Nproc = 1,
) -> Printout:
    """Check every record of some data sets."""
    from ...pipelines.prepare.inspect import inspect_data

    work = partial(scan, partial(inspect_data, data), Reading(person_depth, images, same_names))
    found = launch(work, nproc, needs_torch=False)
    sizes = ", ".join(f"{size} ({count:,})" for size, count in found["sizes"].items())
    summary = (
        f"{found['images']:,} usable images of {found['identities']:,} identities",
        *(f"  {count:,} in {path}" for path, count in found["sets"].items() if len(data) > 1),
        f"Sizes: {sizes or 'none'}",
    )
    empty = [path for path, count in found["sets"].items() if not count]
    remedy = "Correct the problems above, or copy the set again."
    failure = InputError(f"{empty[0]}: has no usable image. {remedy}") if empty else None
    return Printout(found, *summary, *listed("Problems", found["problems"]), failure=failure)


def pack(
    folder: Annotated[list[Path], typer.Argument(help=f"{SETS_HELP} For a .bin, one set or a pair list.")],
    out: Annotated[Path, typer.Argument(help="A new folder for the set, or a new .bin file.")],
    images: Images = None,
    person_depth: PersonDepth = None,
    same_names: SameNames = None,
    folders: Annotated[
        bool, typer.Option("--folders", help="Write a folder of image files for each person, not RecordIO.")
    ] = False,
    nproc: Nproc = 1,
) -> Printout:
    """Pack aligned crops into one train.rec, train.idx and property, or into the pairs of a .bin."""
    if out.suffix.lower() == ".bin":
        if len(folder) > 1 or folders:
            raise InputError(
                f"{out}: a .bin holds the pairs of one list or set. Give one, without --folders."
            )
        from ...pipelines.prepare.pack_pairs import pack_pairs

        work = partial(on_main, partial(pack_pairs, folder[0], out, images, person_depth))
        pairs = launch(work, nproc, needs_torch=False)
        return Printout(pairs, f"Packed {pairs['pairs']:,} pairs of {pairs['images']:,} images into {out}")
    from ...pipelines.prepare.pack import pack

    work = partial(
        scan, partial(pack, folder, out, folders=folders), Reading(person_depth, images, same_names)
    )
    packed = launch(work, nproc, needs_torch=False)
    summary = f"Packed {packed['images']:,} images of {packed['identities']:,} identities into {out}"
    return Printout(packed, summary, *listed("Skipped", packed["skipped"]))
