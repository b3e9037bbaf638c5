"""`python -m svface.launcher` is the svface command, for scripts that cannot count on PATH."""

from .cli import main

main()
