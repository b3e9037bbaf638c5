"""The svface command: parse, call, print."""

from .root import app, main

__all__ = ["app", "main"]
