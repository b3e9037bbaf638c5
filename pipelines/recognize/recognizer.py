"""The import path that release 0.1.0 had for these names."""

from ..inference.recognizer import NoFace, Recognizer

__all__ = ["NoFace", "Recognizer"]
