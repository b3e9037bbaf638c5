"""Runs a command in the test's own process, which is quicker than starting one."""

import json
import logging
from typing import NamedTuple

from typer.main import get_command

from svface.launcher.cli.root import app


class Said(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return list(map(json.loads, self.out.splitlines()))


def in_process(capfd, *words):
    """It raises the command's errors."""
    capfd.readouterr()
    logging.getLogger("svface").handlers = []
    get_command(app).main(list(map(str, words)), standalone_mode=False)
    return Said(*capfd.readouterr())
