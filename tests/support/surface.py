"""What a program can see of svface: parameters, flags and config keys, as plain values."""

import inspect

import typer
from pydantic import BaseModel


def parameters(function):
    """As in a signature, with `*` before the first that must be named."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        if name != "self":
            found.append(
                name if parameter.default is parameter.empty else f"{name}={_plain(parameter.default)}"
            )
    return found


def _plain(default):
    """An object's text may change while its meaning stays."""
    return repr(default) if isinstance(default, str | int | float | tuple | None) else "..."


def commands(app):
    """Each command's arguments in their order, and its flags."""

    def walk(command, words):
        for name, inner in getattr(command, "commands", {}).items():
            yield from walk(inner, [*words, name])
        if not hasattr(command, "commands"):
            names = [name for each in command.params for name in (*each.opts, *each.secondary_opts)]
            yield " ".join(words), names

    return dict(walk(typer.main.get_command(app), []))


def config_keys(schema, prefix=""):
    for name, field in schema.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from config_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name
