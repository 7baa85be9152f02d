"""Parses the signatures and definitions of the C primitives from templates/primitives.h."""

import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from micro.backends.sources import read_template

GENERICS = {"AnyFloatPtr": ("FloatPtr", "ActivationPtr"), "AnyIntPtr": ("IntPtr", "BytePtr", "Int8Ptr")}
DEFINITION = re.compile(r"^(?:INLINE|NOINLINE) (\w+) (k_\w+)\(([^)]*)\)", re.MULTILINE)
REFERENCE = re.compile(r"\bk_\w+")


class Signature(NamedTuple):
    """Type names are identical in the kernels and in C."""

    symbol: str
    parameters: tuple[str, ...]
    result: str


@cache
def load_paragraphs() -> list[str]:
    source = re.sub(r'#include "(.*)"', lambda match: read_template(match[1]).strip(), read_template("primitives.h"))
    found = source.strip().split("\n\n")[1:]  # The first paragraph is a comment for maintainers.
    for generic, kinds in GENERICS.items():
        found = [text.replace(generic, kind) for text in found for kind in (kinds if generic in text else kinds[:1])]
    return found


@cache
def load_overloads() -> dict[str, list[Signature]]:
    """Maps each primitive's name to the signatures of its overloads."""
    found = defaultdict(list)
    for result, symbol, parameters in dict.fromkeys(DEFINITION.findall("\n".join(load_paragraphs()))):
        kinds = tuple(parameter.split()[0] for parameter in parameters.split(","))
        found[re.sub(r"^k_|_[A-Z]\w*$", "", symbol)].append(Signature(symbol, kinds, result))
    return dict(found)


def select_primitives(code: str) -> str:
    """Returns only the definitions that `code` references, directly or transitively."""
    needed, kept = set(REFERENCE.findall(code)), []
    for text in reversed(load_paragraphs()):
        defined = {symbol for _, symbol, _ in DEFINITION.findall(text)}
        if not defined or defined & needed:
            needed.update(REFERENCE.findall(text))
            kept.append(text)
    return "\n\n".join(reversed(kept))
