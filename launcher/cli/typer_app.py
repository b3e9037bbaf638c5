"""The Typer application, extended with option groups and with plain flags in its help."""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from .option_groups import as_typer_command


class _PlainFlags:
    """Drops the `<bool>` that Typer's help shows after a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class PlainCommand(_PlainFlags, TyperCommand): ...


class PlainGroup(_PlainFlags, TyperGroup): ...


class App(typer.Typer):
    def command(self, name: str | None = None, **options: Any) -> Any:
        register = super().command(name, cls=PlainCommand, **options)

        def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
            register(as_typer_command(command))
            return command

        return decorate
