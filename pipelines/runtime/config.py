"""Reads a config: a preset or a YAML file, then key=value overrides, checked against a schema."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from .errors import InputError
from .files import expand_user
from .settings import Settings

S = TypeVar("S", bound=Settings)

MAX_BYTES = 1 << 20
MAX_DEPTH = 8
NOTHING = ("", "~", "null", "Null", "NULL")
NO_BREAK_SPACE = "holds a no-break space, as text from a web page can. Type a plain one."
NEAR = 0.75  # the minimum similarity of a mistyped name to the right one
# What people set in other trainers' configs, by the words in such a key.
KINDS = {
    r"wandb|mlflow": "Set log.to=wandb or log.to=mlflow",
    r"comet|neptune|clearml|tensorboard": (
        "Every run writes tensorboard/ and metrics.jsonl, and log.to takes wandb and mlflow"
    ),
    r"gpus?|devices?|nproc|nodes|world_size": "Give the command --nproc, or `submit` --nodes",
    r"learning_rate": "Set train.lr",
}


def presets(kind: str = "") -> dict[str, Path]:
    folder = Path(str(files("svface.configs"))) / kind
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(
    schema: type[S], source: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, Any] = ()
) -> S:
    """Read a config, apply the overrides and check it.

    `source` is a preset's name or a file. Relative paths start from the current folder.

    `overrides` are texts such as "train.lr=0.1", or a mapping such as {"train.lr": 0.1, "out": Path("run")}.
    """
    source, named = os.fspath(source), presets(schema.PRESETS)
    entries = {key: (value, place) for key, value, place in _read(source, named)}
    config = _validated(schema, entries, overrides)
    if source not in named:
        return config
    return config.adapted({key: value for key, (value, _) in entries.items()}, dict(overridden(overrides)))


def with_overrides(config: S, overrides: Sequence[str] | Mapping[str, Any]) -> S:
    given = dotted(config.model_dump(exclude_unset=True))
    return _validated(type(config), {key: (value, "") for key, value in given.items()}, overrides)


def _validated(
    schema: type[S], entries: dict[str, tuple[Any, str]], overrides: Sequence[str] | Mapping[str, Any]
) -> S:
    """Apply the overrides and build the config.

    `entries` has each key's value, and its place for messages.
    """
    known = dict(fields(schema))
    entries = entries | {key: (value, "") for key, value in overridden(overrides)}
    nested: dict[str, Any] = {}
    open_keys = tuple(f"{key}." for key, field in known.items() if get_origin(field.annotation) is dict)
    for key, (value, place) in entries.items():
        if f"{key}." in open_keys and value is None:
            continue
        if key.startswith(open_keys) or f"{key}." in open_keys:  # such as model.options.KEY
            if inner := next((name for name in entries if name.startswith(f"{key}.")), None):
                raise InputError(
                    f"{place}{key}: is set to a value, and {inner} is set too. Keep one of them."
                )
        elif key not in known:
            if value is None and any(name.startswith(f"{key}.") for name in known):
                continue  # an empty section
            raise InputError(f"{place}{key}: {_unknown(key, list(known), schema.OTHER_KEYS)}")
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        raise InputError(
            "\n".join(_explain(problem, entries, schema) for problem in error.errors())
        ) from None


def fields(schema: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every key of a schema, dotted, with its field."""
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a nested config to one mapping with dotted keys."""
    flat = {}
    for name, value in config.items():
        flat.update(
            dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
        )
    return flat


def as_override(key: str, value: object) -> str:
    """Return the text that sets a key to a number, a flag, null or a word in lower case."""
    return f"{key}={'null' if value is None else str(value).lower()}"


def overridden(overrides: Sequence[str] | Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each override."""
    if isinstance(overrides, Mapping):
        yield from dotted(overrides).items()
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(
                f"{override}: is not an override. Write key=value with no spaces, as in train.lr=0.1."
            )
        value = _parse(text, override) if text.startswith(("[", "{")) else yaml.ScalarNode("", text)
        yield from ((name, plain) for name, plain, _ in _flatten(key.strip(), value, override))


def _read(source: str, named: Mapping[str, Path]) -> list[tuple[str, Any, str]]:
    path = named.get(source) or expand_user(source)
    if not os.path.lexists(path) and os.path.lexists(f"{path}.py"):  # as arcface_torch's users name one
        path = Path(f"{path}.py")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"{source}: is not a preset and cannot be read as a file ({error.strerror}). "
            f"Give a YAML file or one of {', '.join(named)}."
        ) from None
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{source}: is over {MAX_BYTES >> 20} MiB, too large for a config. Give a YAML file."
        )
    if path.suffix.lower() == ".py" and b"config." in content:
        raise InputError(
            f"{source}: is Python, which svface does not run. Start from one of {', '.join(named)}, and "
            "override what differs. The manual's page from-arcface-torch maps each key."
        )
    root = _parse(content, source)
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{source}: is not a config. Write YAML with a `key: value` on each line.")
    entries = {}
    for key, value, line in _flatten("", root, source):
        if key in entries:
            raise InputError(f"{source}, line {line}: {key} is set twice. Keep one of them.")
        entries[key] = key, value, f"{source}, line {line}: "
    return list(entries.values())


def _parse(text: str | bytes, place: str) -> yaml.Node | None:
    """Parse YAML into nodes.

    Values stay text, so that the schema and not YAML decides what `1e-4`, `010` or `no` is.
    """
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(
                    f"{place}: is nested more than {MAX_DEPTH} deep, which no setting is. Check it."
                )
            if isinstance(event, yaml.AliasEvent):
                raise InputError(f"{place}: uses the YAML alias *{event.anchor}. Write the value out.")
        return yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Check its colons, quotes and brackets, and indent with spaces."
        if "\xa0" in os.fsdecode(text):
            remedy = f"It {NO_BREAK_SPACE}"
        raise InputError(f"{place}{line}: is not valid YAML ({error.problem}). {remedy}") from None
    except yaml.YAMLError:
        raise InputError(f"{place}: is not readable text. Save it as UTF-8.") from None


def _flatten(key: str, node: yaml.Node | None, place: str) -> Iterator[tuple[str, Any, int]]:
    """Yield a YAML node's dotted keys with their values and lines."""
    assert node is not None
    line = node.start_mark.line + 1 if node.start_mark else 1
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _flatten(f"{key}.{name.value}".removeprefix("."), value, place)
    elif isinstance(node, yaml.ScalarNode):
        yield key, None if node.value in NOTHING and not node.style else node.value, line
    elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
        yield key, [item.value for item in node.value], line
    else:
        raise InputError(f"{place}, line {line}: {key} has a list of lists or sections. List plain values.")


def _unknown(key: str, known: list[str], other_keys: Mapping[str, str]) -> str:
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"is a section. Set one of its keys: {', '.join(inside)}."
    if "\xa0" in key:
        return NO_BREAK_SPACE
    wanted = key.lower().lstrip("-").replace("-", "_")
    section, _, name = wanted.rpartition(".")
    if wanted not in other_keys and (near := _near_key(wanted, known)):
        return f"is not a config key. Did you mean {near}?"
    words = wanted.replace(".", "_")
    kinds = (advice for kind, advice in KINDS.items() if re.search(f"(^|_)({kind})(_|$)", words))
    if advice := other_keys.get(name) or next(kinds, None):
        return f"is not a config key here. {advice}."
    return f"is not a config key. {_choices(section, known)}; the manual's page configuration explains them."


def _near_key(wanted: str, known: list[str]) -> str | None:
    """Return the known key that a wrong one most likely means.

    Only the last names are compared, since a shared section makes any two keys look alike.
    """
    name, last = wanted.rpartition(".")[2], {key: key.rpartition(".")[2] for key in known}
    alike = get_close_matches(name, last.values(), len(known), NEAR)
    near = [key for key in known if last[key] == name or key.replace(".", "_") == wanted.replace(".", "_")]
    near = near or [key for key in known if last[key] in alike]
    return next(iter(get_close_matches(wanted, near, 1, 0)), None)


def _choices(section: str, known: list[str]) -> str:
    """List, for a message, the keys of the innermost section that exists."""
    while section and not any(key.startswith(f"{section}.") for key in known):
        section = section.rpartition(".")[0]
    prefix = f"{section}." if section else ""
    names = dict.fromkeys(key.removeprefix(prefix).split(".")[0] for key in known if key.startswith(prefix))
    return f"{f'The section {section}' if section else 'A config'} has {', '.join(names)}"


def _explain(problem: Any, entries: Mapping[str, tuple[Any, str]], schema: type[Settings]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if problem["type"] == "missing":
        key = next(
            name for name, field in fields(schema) if f"{name}.".startswith(f"{key}.") and field.is_required()
        )
        return f"{key}: is not set. Add {key}=... to the command. {schema.meaning(key)}"
    if key not in entries:
        return f"{cause}."  # a rule between keys, which names them itself
    value, place = entries[key]
    given = "an empty value" if value is None else repr(value)
    return f"{place}{key}: {given} will not do. {cause[0].upper()}{cause[1:]}."
