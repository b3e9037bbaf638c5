"""The base of every section of a config."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


class Settings(BaseModel):
    """Immutable, with no unknown keys. The docstring under a field is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    PRESETS: ClassVar[str] = ""  # their folder below configs
    OTHER_KEYS: ClassVar[dict[str, str]] = {}  # advice for those that people know from elsewhere


def at_home(path: str | os.PathLike[str]) -> Path:
    """As in a shell, a name such as ~old stays as it is where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises)


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


OneOrMany = BeforeValidator(_as_list)
UserPath = Annotated[Path, AfterValidator(lambda path: at_home(path).absolute())]
UserPaths = Annotated[list[UserPath], OneOrMany]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
