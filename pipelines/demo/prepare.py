"""The demo: photos to crops, some people held out as pairs, and the config that trains on the rest."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..checkpoints import history
from ..data.dataset import open_dataset
from ..data.exclusion import can_be_listed
from ..data.formats.bin_file import write_bin
from ..data.photos.folders import MANIFEST
from ..prepare.align.options import AlignOptions
from ..prepare.pack_pairs import draw_pairs
from ..recognize.config import FaceConfig
from ..runtime.config import load_config
from ..runtime.errors import InputError
from ..runtime.files import atomic, expand_user
from .deployment import deployment_commands
from .synthetic_sets import write_photos

log = logging.getLogger(__name__)

PEOPLE, PHOTOS_EACH, PAIRS, STEPS = 660, 8, 600, 480
MOST_HELD_OUT, HELD_OUT_SHARE = 60, 1 / 4


@dataclass(frozen=True)
class Demo:
    config: FaceConfig
    nproc: int
    pairs: Path
    alignment: AlignOptions | None
    synthetic: bool = True

    def hold_out(self) -> None:
        """Write pairs of a few aligned people, whom training then leaves out."""
        if self.alignment and not self.pairs.exists():
            _write_pairs(self.alignment, self.pairs.with_name("held-out.txt"), self.pairs)

    def after_training(self) -> list[list[object]]:
        """Return the words of each svface command that follows."""
        if not self.alignment:
            return []
        held_out = self.pairs.with_name("held-out.txt")
        return deployment_commands(self.config.out, self.alignment, held_out, self.synthetic)


def prepare_demo(out: Path, overrides: Sequence[str] = (), photos: Path | None = None) -> Demo:
    """Plan the demo's steps. Without `photos`, render synthetic ones into `out`, unless they are there."""
    out, nproc = expand_user(out).absolute(), 1 if torch.cuda.device_count() == 1 else 2  # one per GPU

    # A demo of an earlier release took all of the preset's steps, and must resume with them.
    began = history.newest_manifest(out)
    length = [] if began and began.config["train"]["steps"] != STEPS else [f"train.steps={STEPS}"]

    def config(*places: str) -> FaceConfig:
        return load_config(FaceConfig, "demo", [f"out={out}", *length, *places, *overrides])

    if not photos and (faces := out / "synthetic-faces").exists():  # an older demo began with crops
        pairs = faces / "synthetic.bin"
        return Demo(config(f"data.train={faces}/train", f"data.val={pairs}"), nproc, pairs, None)
    pairs = out / ("held-out.bin" if photos else "synthetic.bin")
    checked = config(f"data.train={out}/crops", f"data.val={pairs}", f"data.exclude={out}/held-out.txt")
    if (out / "held-out.txt").exists() and not (pairs.exists() or (out / "crops" / MANIFEST).exists()):
        raise _not_a_demo(out, "held-out.txt")
    if (out / "deployed").exists() and not pairs.exists():
        raise _not_a_demo(out, "deployed/")
    if not photos and not (out / "synthetic-photos").exists():
        log.info(
            "Rendering photos of %d synthetic people. They show that svface works, not how well.", PEOPLE
        )
        with atomic(out / "synthetic-photos") as draft:
            write_photos(draft, people=PEOPLE, photos_each=PHOTOS_EACH)
    alignment = AlignOptions(photos or out / "synthetic-photos", out / "crops")
    return Demo(checked, nproc, pairs, alignment, synthetic=not photos)


def _write_pairs(alignment: AlignOptions, names_file: Path, pairs_file: Path) -> None:
    dataset, rng = open_dataset([alignment.out]), np.random.default_rng(0)
    labels, names = dataset.sources[0].index.rows["label"], dataset.sources[0].names()
    repeated = [label for label in np.flatnonzero(np.bincount(labels) > 1) if can_be_listed(names[label])]
    count = min(max(round(HELD_OUT_SHARE * dataset.num_classes), 2), MOST_HELD_OUT, len(repeated))
    if count < 2 or dataset.num_classes < count + 2:
        raise InputError(
            f"{alignment.photos}: has too few people to train on some and test on others. "
            "Give at least four, two of them with two photos or more."
        )
    people, crops = rng.choice(repeated, count, replace=False), defaultdict(list)
    for record in dataset.records(np.flatnonzero(np.isin(labels, people))):
        crops[record.label].append(record)
    images = [record.read() for record in draw_pairs([crops[label] for label in people], PAIRS, rng)]
    same = [pair % 2 == 0 for pair in range(PAIRS)]
    listed = "".join(f"{names[label]}\n" for label in people).encode()
    if names_file.exists() and names_file.read_bytes() != listed:  # an interrupted demo left the same list
        raise _not_a_demo(names_file.parent, names_file.name)
    with atomic(names_file, [alignment.out]) as draft:
        draft.write_bytes(listed)
    write_bin(pairs_file, images, same, [alignment.out])


def _not_a_demo(out: Path, name: str) -> InputError:
    return InputError(f"{out}: is no demo's folder, and its {name} would be lost. Set another --out.")
