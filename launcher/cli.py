"""The svface command: parse, call, print. Each command imports its pipeline late, to keep --help quick."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ..pipelines import __version__
from ..pipelines.runtime.errors import SvfaceError
from . import (
    advice_cli,
    bench_cli,
    data_cli,
    detector_cli,
    eval_cli,
    model_cli,
    photos_cli,
    submit_cli,
    train_cli,
    tune_cli,
)
from .across_ranks import rank_command
from .launch import exit_with, leave_rank_0_time
from .options import new_app
from .output import start_logging
from .place import own_rank
from .signals import hold_stop_signals

app = new_app("Train face recognition models on millions of identities.")


def _section(title: str, *commands: Callable[..., None], **groups: typer.Typer) -> None:
    for command in commands:
        app.command(rich_help_panel=title)(command)
    for name, group in groups.items():
        app.add_typer(group, name=name, rich_help_panel=title)


_section("Train", train_cli.demo, train_cli.train, submit_cli.submit, train_cli.report)
_section(
    "Data", photos_cli.align, data_cli.inspect, data_cli.pack, photos_cli.detect, detector=detector_cli.app
)
_section("Use a model", model_cli.compare, model_cli.embed, model_cli.export, eval=eval_cli.app)
_section("Measure", advice_cli.plan, advice_cli.doctor, tune_cli.tune, bench=bench_cli.app)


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


def main() -> None:
    # The deepspeed launcher puts --local_rank first, and sets LOCAL_RANK as well.
    sys.argv[1:] = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]
    if across_ranks := rank_command(sys.argv[1:]):
        hold_stop_signals()
    try:
        sys.exit(app(standalone_mode=own_rank() == 0))
    except typer.TyperException as error:  # a wrong flag, which rank 0 explains
        leave_rank_0_time()
        sys.exit(error.exit_code)
    except SvfaceError as error:
        if across_ranks:
            exit_with(error)
        print(f"Rank {own_rank()}: {error}" if own_rank() else error, file=sys.stderr)
        sys.exit(error.exit_code)
