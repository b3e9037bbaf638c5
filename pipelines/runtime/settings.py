"""The base of every section of a config."""

import ast
import inspect
import math
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from .files import expand_user
from .hub import is_on_hub

INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
DECIMAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?", re.IGNORECASE)


class Settings(BaseModel):
    """A section of a config: immutable, with no unknown keys.

    The docstring under a field is its entry in the manual.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    PRESETS: ClassVar[str] = ""  # their folder below configs
    OTHER_KEYS: ClassVar[dict[str, str]] = {}  # advice for those that people know from elsewhere

    def adapted(self, preset: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """Adjust the values of a preset that its overrides have outdated. Both have dotted keys."""
        return self

    @classmethod
    def meaning(cls, key: str) -> str:
        """Return the docstring of a dotted key. pydantic would read all of them, at every start."""
        name, _, rest = key.partition(".")
        if rest:
            return cast(type[Settings], cls.model_fields[name].annotation).meaning(rest)
        owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
        body = cast(ast.ClassDef, ast.parse(inspect.getsource(owner)).body[0]).body
        for pair in pairwise(body):
            match pair:
                case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))) if field == name:
                    return inspect.cleandoc(text)
        return ""


def is_import_path(name: str) -> bool:
    """Return whether a name has the form `package.module:name`."""
    module, _, attribute = name.partition(":")
    return all(map(str.isidentifier, f"{module}.{attribute}".split(".")))


def _as_json_types(value: Any) -> Any:
    """Convert an option's value to JSON's types. Configs give text, and no schema says what an option is."""
    if isinstance(value, Mapping):
        return {str(key): _as_json_types(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_types(each) for each in value]
    if isinstance(value, str):
        number = int if INTEGER.fullmatch(value) else float if DECIMAL.fullmatch(value) else None
        return (
            _as_json_types(number(value))
            if number
            else {"true": True, "false": False}.get(value.lower(), value)
        )
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"cannot store {value!r} as an option. Give finite numbers, text, booleans or lists")


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


OneOrMany = BeforeValidator(_as_list)
UserPath = Annotated[Path, AfterValidator(lambda path: expand_user(path).absolute())]
ModelPath = Annotated[
    Path, AfterValidator(lambda path: path if is_on_hub(path) else expand_user(path).absolute())
]
"""A config key's model. A hub address stays as it is until `local_model` is called."""
UserPaths = Annotated[list[UserPath], OneOrMany]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Options = Annotated[dict[str, Any], BeforeValidator(lambda options: _as_json_types(options or {}))]
