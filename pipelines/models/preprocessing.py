"""How RGB values from 0 to 255 become a network's input. This module imports neither torch nor NumPy."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ..runtime.errors import InputError

PerChannel = float | tuple[float, float, float]
"""One number for all channels, or one each for R, G and B."""
Numbers = float | str | Iterable[float]


@dataclass(frozen=True)
class Preprocessing:
    """Normalisation as (x - mean) / std in RGB order. With `bgr`, the channels are reversed afterwards."""

    mean: PerChannel = 127.5
    std: PerChannel = 127.5
    bgr: bool = False

    def __str__(self) -> str:
        return f"{'BGR' if self.bgr else 'RGB'}, (x - {_short(self.mean)}) / {_short(self.std)}"

    @classmethod
    def from_text(cls, text: str) -> "Preprocessing | None":
        """Parse what `str` gives, to its six digits. Return None for any other text."""
        if not (found := re.fullmatch(r"(RGB|BGR), \(x - (.*)\) / (.*)", text)):
            return None
        mean, std = (re.sub("[RGB] ", "", numbers) for numbers in found.group(2, 3))
        try:
            return cls(per_channel(mean), positive_per_channel(std), found[1] == "BGR")
        except ValueError:
            return None


@dataclass(frozen=True)
class Overrides:
    """The user's --mean, --std and --bgr. A field that is None keeps the model's own value."""

    mean: PerChannel | None = None
    std: PerChannel | None = None
    bgr: bool | None = None

    @classmethod
    def parse(cls, mean: Numbers | None, std: Numbers | None, bgr: bool | None) -> "Overrides":
        values: dict[str, Any] = {}
        for name, value, check in ("mean", mean, per_channel), ("std", std, positive_per_channel):
            try:
                values[name] = None if value is None else check(value)
            except ValueError as error:
                raise InputError(f"--{name}: {value!r} will not do: {error}.") from None
        return cls(**values, bgr=bgr)

    def __bool__(self) -> bool:
        return self != Overrides()

    @property
    def settles_scaling(self) -> bool:
        return self.mean is not None and self.std is not None

    def over(self, others: "Overrides") -> "Overrides":
        """Return these overrides, with `others` for what they leave open."""
        return replace(others, **self._given())

    def applied_to(self, default: Preprocessing) -> Preprocessing:
        return replace(default, **self._given())

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def per_channel(value: Any) -> PerChannel:
    """Parse a number, three numbers, or text such as `1,2,3`. Three equal numbers become one."""
    parts = value.strip("()[] ").split(",") if isinstance(value, str) else value
    try:
        numbers = [float(part) for part in (parts if isinstance(parts, Iterable) else [parts])]
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise ValueError("give one number, or three as R,G,B")
    return numbers[0] if len(set(numbers)) == 1 else (numbers[0], numbers[1], numbers[2])


def positive_per_channel(value: Any) -> PerChannel:
    if min(rgb(numbers := per_channel(value))) <= 0:
        raise ValueError("give numbers greater than 0")
    return numbers


def rgb(value: PerChannel) -> tuple[float, float, float]:
    return value if isinstance(value, tuple) else (value, value, value)


def as_text(value: PerChannel) -> str:
    """Return text that `per_channel` parses back to exactly the same value."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _short(value: PerChannel) -> str:
    return f"[R {value[0]:g}, G {value[1]:g}, B {value[2]:g}]" if isinstance(value, tuple) else f"{value:g}"
