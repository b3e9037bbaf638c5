"""The import path that release 0.1.0 had for this name."""

from ..inference.embed import open_embedder

__all__ = ["open_embedder"]
