"""Validates and parses argument values."""

import re
from numbers import Integral, Real

import numpy as np

from micro.base.errors import MicroError, require

FLOAT32_MIN, FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
SIZE_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20}


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    require(value in choices, f"unknown {name} {value!r}: choose from {', '.join(choices)}")


def require_type(name: str, value: object, expected_type: type) -> None:
    require(isinstance(value, expected_type), f"{name} takes a micro.{expected_type.__name__}, not {value!r}")


def require_integer(name: str, value: int, minimum: int) -> None:
    is_valid = isinstance(value, Integral) and minimum <= int(value) < 1 << 30
    require(is_valid, f"{name} must be an integer, at least {minimum} and below 2**30, not {value!r}")


def require_positive(name: str, value: float) -> None:
    is_valid = isinstance(value, Real) and FLOAT32_MIN <= float(value) <= FLOAT32_MAX
    require(is_valid, f"{name} must be positive and fit a float32, not {value!r}")


def require_fraction(name: str, value: float) -> None:
    require(isinstance(value, Real) and 0 <= float(value) < 1, f"{name} must be at least 0 and below 1, not {value!r}")


def parse_size(size: int | str) -> int:
    """Returns the byte count for a number, or for text such as 24000, 24K, 24KB or 1.5MiB. K is 1,024."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)\s*([KM]?)(?:I?B)?", str(size).strip().upper().replace("_", ""))
    if not match:
        raise MicroError(f"{size!r} is not a size: expected a byte count, or a number with the suffix K or M")
    return int(float(match[1]) * SIZE_UNITS[match[2]])
