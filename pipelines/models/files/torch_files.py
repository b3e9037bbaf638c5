"""Reading other trainers' torch checkpoints without running their code, and finding the backbone in one."""

import pickle
import pickletools
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.errors import InputError
from ..factories import skeleton
from ..preprocessing import Preprocessing
from ..registry import NETWORKS
from ..settings import ModelSettings

SUFFIXES = ".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar"
# For each family of networks, a tensor whose size is the embedding dimension.
ARCFACE_TORCH = {
    "iresnet": "features.bias",
    "mobilefacenet": "features.layers.3.bias",
    "vit": "feature.3.bias",
}
LAST_KEYS = {**ARCFACE_TORCH, "ir": "output_layer.3.bias"}
IR_KEY = "input_layer.0.weight"
MAX_DEPTH = 4
EITHER_ORDER = "TFace (RGB) or AdaFace (BGR)"  # both save a bare IR network alike
PREPROCESSING = {
    "arcface_torch": Preprocessing(),
    "MagFace": Preprocessing(0.0, 255.0, bgr=True),
    "AdaFace": Preprocessing(bgr=True),
    "CVLface": Preprocessing(),
    EITHER_ORDER: Preprocessing(),
}
MAGFACE_EPSILON, EPSILON = 2e-5, 1e-5  # of their BatchNorms and of svface's
LEGACY_PICKLES = 4  # before torch 1.6, a file's fourth pickle held its contents
# What trainers keep beside the weights: arguments, callbacks, paths and scores. None of it is imported.
BOOKKEEPING = (
    "argparse.Namespace", "types.SimpleNamespace", "collections.defaultdict", "easydict.", "omegaconf.",
    "pytorch_lightning.", "lightning.", "lightning_fabric.", "pathlib.", "typing.Any",
    "builtins.dict", "builtins.list", "builtins.int", "numpy.dtype", "numpy.ndarray",
    "numpy.core.multiarray.", "numpy._core.multiarray.",
)  # fmt: skip


class Backbone(NamedTuple):
    state: dict[str, Tensor]
    settings: ModelSettings
    unused: list[str]
    """The file's other tensors, by the part of their keys that sets them apart."""
    trainer: str
    """Which trainer saves this network under this prefix."""


class _Ignored:
    """A placeholder for an object of one of the BOOKKEEPING classes."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _PlainMapping:
    """A placeholder for a subclass of dict, because torch's weights-only reader cannot fill one."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_pickled_data(path: Path) -> Any:
    """Load tensors and plain containers only. The file is memory-mapped, so only what is used is read."""
    try:
        is_zip = zipfile.is_zipfile(path)
        allowed = torch.serialization.safe_globals(_placeholders(path, is_zip))
        with allowed, warnings.catch_warnings(action="ignore"):  # about pickles that it then refuses
            return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise _not_run(path, "is damaged, or asks for more than tensors") from error
    except Exception as error:  # torch documents no closed set of errors for damaged files
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{path}: cannot be read as a torch file ({cause}). Copy it again.") from error


def _placeholders(path: Path, is_zip: bool) -> list[Any]:
    names = _unsafe_globals(path) if is_zip else _bookkeeping_in_legacy_file(path)
    return [(_PlainMapping if name.lower().endswith("dict") else _Ignored, name) for name in names]


def _unsafe_globals(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise _not_run(path, "is a TorchScript program")
    names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    if others := [name for name in names if not name.startswith(BOOKKEEPING)]:
        raise _not_run(path, f"asks for more than tensors ({others[0]})")
    return names


def _bookkeeping_in_legacy_file(path: Path) -> list[str]:
    """Read the names from the opcodes, which runs nothing. torch refuses all other names itself."""
    names = set[str]()
    with path.open("rb") as file, suppress(ValueError):  # torch explains a damaged file
        for _ in range(LEGACY_PICKLES):
            names |= {str(name) for opcode, name, _ in pickletools.genops(file) if opcode.name == "GLOBAL"}
    dotted = (name.replace(" ", ".").replace("__builtin__.", "builtins.") for name in names)
    return [name for name in dotted if name.startswith(BOOKKEEPING)]


def _not_run(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: {cause}, and was not run. Give a file that holds a state_dict, such as arcface_torch's "
        "model.pt."
    )


def find_backbone(stored: Any, path: Path) -> Backbone:
    """Find a known network under any wrapping keys or prefix, whatever else the checkpoint holds."""
    tensors = {key.replace("_orig_mod.", ""): value for key, value in _tensors(stored, "", set())}
    found = dict(_backbones(tensors))
    if not found:
        raise InputError(f"{path}: {_what_else(tensors)}")
    plain = [prefix for prefix in found if "ema" not in prefix.replace("_", ".").lower().split(".")]
    prefix, *others = plain or found
    state, settings = found[prefix]
    if rivals := [other for other in others if not _equal(found[other][0], state)]:
        raise InputError(
            f"{path}: holds different networks under {prefix or 'no prefix'} and {rivals[0]}, and does not "
            "say which is the model. Save the state_dict of one in a file of its own."
        )
    unused = tensors.keys() - {prefix + key for key in state}
    trainer = _guess_trainer(settings.name, prefix)
    settings = settings.model_copy(update=vars(PREPROCESSING[trainer]))
    if trainer == "MagFace":  # BatchNorm uses only the sum of the variance and its epsilon
        variances = (key for key in state if key.endswith("running_var"))
        state = state | {key: state[key].float() + (MAGFACE_EPSILON - EPSILON) for key in variances}
    return Backbone(state, settings, sorted({_branch(key, prefix) for key in unused}), trainer)


def _guess_trainer(name: str, prefix: str) -> str:
    """Name the trainer by the wrapper around its network, since several share each family of networks."""
    wrappers, family = prefix.split("."), NETWORKS[name][0]
    if family in ARCFACE_TORCH:
        return "MagFace" if family == "iresnet" and "features" in wrappers else "arcface_torch"
    if "net" in wrappers:
        return "CVLface"
    return "AdaFace" if "state_dict" in wrappers and "model" in wrappers else EITHER_ORDER


def fits(state: Mapping[str, Tensor], settings: ModelSettings) -> bool:
    return _shapes(state) == _shapes_of(settings)


def _tensors(stored: Any, prefix: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Flatten nested mappings to dotted keys. A pickle can hold one mapping many times, or inside itself."""
    if isinstance(stored, Tensor):
        yield prefix.removesuffix("."), stored
    elif isinstance(stored, dict) and id(stored) not in seen and depth < MAX_DEPTH:
        seen.add(id(stored))
        for key, value in stored.items():
            if isinstance(key, str):
                yield from _tensors(value, f"{prefix}{key}.", seen, depth + 1)


def _backbones(tensors: dict[str, Tensor]) -> Iterator[tuple[str, tuple[dict[str, Tensor], ModelSettings]]]:
    """Yield every known network among the tensors, with its key prefix."""
    for family, last in LAST_KEYS.items():
        for prefix in (key.removesuffix(last) for key in tensors if f".{key}".endswith(f".{last}")):
            below = {key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)}
            for name in (name for name, recipe in NETWORKS.items() if recipe[0] == family):
                settings = ModelSettings(name=name).model_copy(update={"dim": below[last].numel()})
                shapes = _shapes_of(settings)
                # Within the network's own modules nothing may be left over, or r34 would pass for r18.
                modules = {key.partition(".")[0] for key in shapes}
                state = {key: value for key, value in below.items() if key.partition(".")[0] in modules}
                if _shapes(state) == shapes:
                    yield prefix, (state, settings)
                    break


def _what_else(tensors: Mapping[str, Tensor]) -> str:
    if any(key.endswith(IR_KEY) for key in tensors):
        return (
            "holds an IR network other than AdaFace's and CVLface's IR-18, IR-50 and IR-101 for 112-pixel "
            "crops. `embed` and `eval` take it as ONNX, AdaFace's with --bgr."
        )
    example = f"Its first tensor is {next(iter(tensors))}" if tensors else "It has no tensors"
    return (
        "holds none of arcface_torch's networks (r18 to r200, mbf, mbf_large, vit_t to vit_h) or AdaFace's "
        f"(ir18, ir50, ir101) for 112-pixel crops. {example}. svface trains and exports no other trainer's "
        "networks from their files; `embed` and `eval` take them as ONNX."
    )


def _shapes(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items() if "num_batches_tracked" not in key}


def _shapes_of(settings: ModelSettings) -> dict[str, torch.Size]:
    return _shapes(skeleton(settings).state_dict())


def _equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def _branch(key: str, prefix: str) -> str:
    """Return `key` up to its first part that the backbone's prefix lacks."""
    parts, own = key.split("."), prefix.split(".")
    shared = next((at for at, pair in enumerate(zip(parts, own, strict=False)) if pair[0] != pair[1]), 0)
    return ".".join(parts[: shared + 1])
