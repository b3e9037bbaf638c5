"""Groups of options that are declared once, and that a command takes as one parameter."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import wraps
from typing import Annotated, Any, Self

import typer

from .output import Printout, stdout_kept_clean

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
AS_JSON = inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=AsJson)


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """A dataclass whose fields are annotated as Typer's options are."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick this group's values out of a command's parsed arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})


def as_typer_command(command: Callable[..., Printout | None]) -> Callable[..., None]:
    """Return `command` as Typer needs it: with one parameter for each field of each of its groups.

    One that returns a `Printout` gains --json, and nothing else that it prints reaches standard output.
    """
    signature = inspect.signature(command, eval_str=True)
    declared, prints = signature.parameters, signature.return_annotation is Printout
    groups = {name: each.annotation for name, each in declared.items() if _is_group(each.annotation)}
    expanded: list[inspect.Parameter] = []
    for name, parameter in declared.items():
        expanded += inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]

    @wraps(command)
    def call(**arguments: Any) -> None:
        own = {name: groups[name].of(arguments) if name in groups else arguments[name] for name in declared}
        with stdout_kept_clean() if prints else nullcontext():
            printout = command(**own)
        if printout:
            printout.show(arguments["as_json"])

    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in expanded + [AS_JSON] * prints]
    call.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in named}
    return call


def _is_group(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, OptionGroup)
