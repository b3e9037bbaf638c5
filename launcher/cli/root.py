"""The list of commands, and `main`. Each command imports its pipeline late, to keep --help quick."""

import atexit
import copy
import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ...pipelines import __version__
from ...pipelines.runtime.errors import SvfaceError
from ...pipelines.runtime.expiry import expire_embeddings
from ...pipelines.runtime.libraries import needing_full_install
from ..distributed.launch import exit_with, leave_rank_0_time
from ..distributed.logs import start_logging
from ..distributed.rank_environment import own_rank
from ..distributed.signals import hold_stop_signals
from . import (
    advice,
    bench,
    clean,
    data,
    detector,
    evaluation,
    export,
    forget,
    gallery,
    model,
    photos,
    submit,
    train,
    tune,
)
from .across_ranks import rank_command
from .options import new_app

CALL_OTHER_COMMANDS = "demo", "submit"

app = new_app("Train face recognition models on millions of identities.")


def _section(title: str, *commands: Callable[..., None], **groups: typer.Typer) -> None:
    for command in commands:
        app.command(rich_help_panel=title)(command)
    for name, group in groups.items():
        app.add_typer(group, name=name, rich_help_panel=title)


_section("Train", train.demo, train.train, submit.submit, train.report)
_section(
    "Data",
    photos.align,
    data.inspect,
    clean.clean,
    data.pack,
    forget.forget,
    photos.detect,
    detector=detector.app,
)
_section(
    "Use a model",
    model.compare,
    model.embed,
    gallery.enroll,
    gallery.identify,
    export.export,
    eval=evaluation.app,
)
_section("Measure", advice.plan, advice.doctor, tune.tune, bench=bench.app)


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


def _app_for(words: list[str]) -> typer.Typer:
    """Return the app with only the command that `words` name, since Typer builds all that it has."""
    named = copy.copy(app)
    named.registered_groups = [each for each in app.registered_groups if each.name in words[:1]]
    named.registered_commands = [
        each for each in app.registered_commands if each.callback and each.callback.__name__ in words[:1]
    ]
    is_known = named.registered_commands or named.registered_groups
    return named if is_known and words[0] not in CALL_OTHER_COMMANDS else app


def main() -> None:
    atexit.register(gc.freeze)  # Python's last collections would take a tenth of a short command's time
    # The deepspeed launcher puts --local_rank first, and sets LOCAL_RANK as well.
    sys.argv[1:] = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]
    if sys.argv[1:2] == ["compare"]:
        gc.disable()  # it is over before garbage matters, and its imports would start many collections
    if across_ranks := rank_command(sys.argv[1:]):
        hold_stop_signals()
    try:
        with needing_full_install("This command"):
            sys.exit(_app_for(sys.argv[1:])(standalone_mode=own_rank() == 0))
    except typer.TyperException as error:  # a wrong flag, which rank 0 explains
        leave_rank_0_time()
        sys.exit(error.exit_code)
    except SvfaceError as error:
        if across_ranks:
            exit_with(error)
        print(f"Rank {own_rank()}: {error}" if own_rank() else error, file=sys.stderr)
        sys.exit(error.exit_code)
