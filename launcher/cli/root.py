"""The list of commands, and `main`. A command is imported when it is used, and its pipeline later still."""

import atexit
import gc
import os
import sys
import threading
import time
from collections import UserDict
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.main import get_group

from ...pipelines import __version__
from ...pipelines.runtime.errors import SvfaceError
from ...pipelines.runtime.expiry import expire_embeddings
from ...pipelines.runtime.libraries import needing_full_install
from ..distributed.launch import exit_with, leave_rank_0_time
from ..distributed.logs import start_logging
from ..distributed.rank_environment import own_rank
from ..distributed.signals import hold_stop_signals
from .across_ranks import rank_command
from .options import new_app
from .typer_app import PlainGroup

# The commands and groups by the sections of --help. Each is NAME, or MODULE.NAME where the two differ.
SECTIONS = {
    "Train": "train.demo train submit train.report",
    "Data": "photos.align data.inspect clean data.pack forget photos.detect detector",
    "Use a model": "model.compare model.embed gallery.enroll gallery.identify export evaluation.eval",
    "Measure": "advice.plan advice.doctor tune bench",
}


class _Commands(UserDict[str, Any]):
    """The commands by name. It stores each one's module and section, and builds a command when asked."""

    def __getitem__(self, name: str) -> Any:
        return _built(name, *self.data[name])


@cache
def _built(name: str, module_name: str, section: str) -> Any:
    module, holder = import_module(f".{module_name}", __package__), new_app("")
    if group := getattr(module, "app", None):
        holder.add_typer(group, name=name, rich_help_panel=section)
    else:
        holder.command(rich_help_panel=section)(getattr(module, name))
    return get_group(holder).commands[name]


class _Root(PlainGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        places = ((each.split("."), section) for section, some in SECTIONS.items() for each in some.split())
        self.commands = _Commands({parts[-1]: (parts[0], section) for parts, section in places})


app = new_app("Train face recognition models on millions of identities.", _Root)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"svface {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    start_logging(own_rank())
    if own_rank() == 0:
        expire_embeddings()


def _collect_garbage_late() -> None:
    """Skip the collections at the start and the exit, which would take a fifth of the time of the imports."""

    def enable_after_imports() -> None:
        imported = 0
        while len(sys.modules) > imported:  # until a second passes without an import
            imported = len(sys.modules)
            time.sleep(1)
        gc.enable()

    gc.disable()
    threading.Thread(target=enable_after_imports, daemon=True).start()
    atexit.register(gc.freeze)


def main() -> None:
    # The deepspeed launcher puts --local_rank first, and sets LOCAL_RANK as well.
    sys.argv[1:] = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would search every installed package
    if across_ranks := rank_command(sys.argv[1:]):
        hold_stop_signals()
    _collect_garbage_late()
    try:
        with needing_full_install("This command"):
            sys.exit(app(standalone_mode=own_rank() == 0))
    except typer.TyperException as error:  # a wrong flag, which rank 0 explains
        leave_rank_0_time()
        sys.exit(error.exit_code)
    except SvfaceError as error:
        if across_ranks:
            exit_with(error)
        print(f"Rank {own_rank()}: {error}" if own_rank() else error, file=sys.stderr)
        sys.exit(error.exit_code)
