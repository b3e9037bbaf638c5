"""Face recognition at the scale of millions of identities. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from .pipelines import __version__
from .pipelines.runtime.errors import InputError, Outage, Stopped, SvfaceError

if TYPE_CHECKING:
    from .launcher.api import train
    from .pipelines.detect.choice import DetectorChoice
    from .pipelines.detect.opening import open_detector
    from .pipelines.export.run import export
    from .pipelines.inference.face_pipeline import Face, NoThreshold
    from .pipelines.inference.gallery.gallery import Gallery
    from .pipelines.inference.gallery.open_gallery import Match
    from .pipelines.inference.opening import open_embedder
    from .pipelines.inference.recognizer import NoFace, PoorFace, Recognizer
    from .pipelines.models.registry import register_backbone
    from .pipelines.recognize.config import FaceConfig
    from .pipelines.runtime.config import load_config
    from .pipelines.train.events import Event

_MODULES = {
    "DetectorChoice": ".pipelines.detect.choice",
    "Event": ".pipelines.train.events",
    "Face": ".pipelines.inference.face_pipeline",
    "FaceConfig": ".pipelines.recognize.config",
    "Gallery": ".pipelines.inference.gallery.gallery",
    "Match": ".pipelines.inference.gallery.open_gallery",
    "NoFace": ".pipelines.inference.recognizer",
    "NoThreshold": ".pipelines.inference.face_pipeline",
    "PoorFace": ".pipelines.inference.recognizer",
    "Recognizer": ".pipelines.inference.recognizer",
    "export": ".pipelines.export.run",
    "load_config": ".pipelines.runtime.config",
    "open_detector": ".pipelines.detect.opening",
    "open_embedder": ".pipelines.inference.opening",
    "register_backbone": ".pipelines.models.registry",
    "train": ".launcher.api",
}

__all__ = [
    "DetectorChoice",
    "Event",
    "Face",
    "FaceConfig",
    "Gallery",
    "InputError",
    "Match",
    "NoFace",
    "NoThreshold",
    "Outage",
    "PoorFace",
    "Recognizer",
    "Stopped",
    "SvfaceError",
    "__version__",
    "export",
    "load_config",
    "open_detector",
    "open_embedder",
    "register_backbone",
    "train",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)
