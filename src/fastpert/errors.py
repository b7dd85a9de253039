"""The library's error and warning, and the wording that messages share."""

import inspect
import math
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from types import FrameType
from typing import Any


class InputError(ValueError):
    """Input that can't be used. The message names the place and the remedy."""


class ServerError(OSError):
    """Prometheus or Jaeger didn't answer, or not in full."""


class FastPERTWarning(UserWarning):
    """An answer that rests on less than was asked for. The message says what stood in."""


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into the library."""
    package = str(Path(__file__).parent)
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FastPERTWarning, stacklevel=level)


def listed(names: Iterable[object], most: int = 8) -> str:
    """Quote some names for a message: `'a', 'b' and 3 more`."""
    quoted = [repr(str(name)[:80]) for name in names]
    if len(quoted) > most:
        return f"{', '.join(quoted[:most])} and {len(quoted) - most} more"
    return ", ".join(quoted) or "none"


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a parameter that is not one of its choices."""
    if value not in list(choices):
        raise InputError(f"{name}={value!r} is not one of {listed(choices, 20)}.")


def check_range(
    name: str, value: Any, low: float, high: float = math.inf, whole: bool = False
) -> None:
    """Refuse a parameter that is not a finite number between two bounds, which are included."""
    if not (
        isinstance(value, Integral if whole else Real)
        and low <= float(value) <= high
        and math.isfinite(value)
    ):
        bounds = f"from {low:g} to {high:g}" if math.isfinite(high) else f"of at least {low:g}"
        raise InputError(f"{name}={value!r} must be a {'whole ' * whole}number {bounds}.")
