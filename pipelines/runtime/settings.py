"""The base of every section of a config."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


class Settings(BaseModel):
    """Immutable, with no unknown keys. The docstring under a field is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    PRESETS: ClassVar[str] = ""  # their folder below configs


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


OneOrMany = BeforeValidator(_as_list)
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
UserPaths = Annotated[list[UserPath], OneOrMany]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
