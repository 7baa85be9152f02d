"""Normalizes text labels, and encodes them as class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from micro.base.errors import MicroError, OMStatus
from micro.graph.model import Array

RowLocator = Callable[[int], str]  # from a sample's index to its location, for error messages
MISSING_VALUES = re.compile(r"-?nan|#?n/a|na|null", re.IGNORECASE)
LABEL_NAME = re.compile(r"label|class|target|activity|category|gesture")
BLOCK_LABEL_COUNT = 1 << 16


def normalize_label(text: str) -> str:
    """Applies NFC, because macOS stores accents as combining characters."""
    return unicodedata.normalize("NFC", text).strip()


def fold_case(text: str) -> str:
    return normalize_label(text).casefold()


def abbreviate_list(items: Sequence[object]) -> str:
    return ", ".join(map(str, items if len(items) <= 12 else [*items[:3], "...", items[-1]]))


def encode_texts(labels: Array) -> tuple[list[str], Array]:
    """Returns the distinct labels in order of appearance, and each label's index among them. Faster than sorting."""
    texts, codes = labels[:1], np.empty(len(labels), np.int32)
    for start in range(0, len(labels), BLOCK_LABEL_COUNT):
        block = labels[start : start + BLOCK_LABEL_COUNT]
        while True:
            order = np.argsort(texts)
            block_codes = order.take(np.searchsorted(texts[order], block), mode="clip")
            new_texts = block[texts[block_codes] != block]
            if not len(new_texts):
                break
            texts = np.append(texts, list(dict.fromkeys(new_texts.tolist())))
        codes[start : start + len(block)] = block_codes
    return list(map(str, texts)), codes


def get_class_key(label: str) -> str:
    """Case does not distinguish classes, except for single letters such as a and A."""
    name = normalize_label(label)
    return name.casefold() if len(name) > 1 else name


def get_case_style(name: str) -> tuple[bool, bool]:
    return name.islower(), name.isupper()


def discover_classes(labels: Array, locate: RowLocator) -> tuple[str, ...]:
    """Returns the distinct labels, sorted. Raises for a probable typo, so that it does not become a class."""
    texts, codes = encode_texts(labels)
    names, counts = list(map(normalize_label, texts)), np.bincount(codes).tolist()
    style_counts: Counter[tuple[bool, bool]] = Counter()
    for name, count in zip(names, counts):
        style_counts[get_case_style(name)] += count
    # A class is spelled in the case that most labels have, so that a variant does not change the sorted order.
    ranks = [(style_counts[get_case_style(name)], count, name) for name, count in zip(names, counts)]
    classes: dict[str, str] = {}
    for code in sorted(range(len(names)), key=ranks.__getitem__, reverse=True):
        name = names[code]
        bare_name = re.sub(r"[\s._'\"]", "", unicodedata.normalize("NFKC", name).casefold())
        is_only_last = len(codes) > 1 and codes[-1] == code and counts[code] == 1
        if get_class_key(classes.setdefault(bare_name, name)) != get_class_key(name):
            problem = f"is nearly {classes[bare_name]!r}"
        elif MISSING_VALUES.fullmatch(name):
            problem = "marks a missing value"
        elif is_only_last and names[codes[-2]] != name and names[codes[-2]].startswith(name):
            problem = f"looks like a truncated {names[codes[-2]]!r}"
        else:
            continue
        location, hint = locate(int((codes == code).argmax())), "correct it, or list the classes in `class_names`"
        raise MicroError(f"{location}: the label {name!r} {problem}: {hint}", OMStatus.INVALID_DATA)
    return tuple(sorted(classes.values()))


def encode_labels(labels: Array, names: Sequence[str], locate: RowLocator) -> Array:
    """Returns each label's index in `names`. Case is ignored unless it distinguishes two of the names."""
    texts, codes = encode_texts(labels)
    key_counts = Counter(map(fold_case, names))
    exact_indices = {normalize_label(name): index for index, name in enumerate(names)}
    folded_indices = {get_class_key(name): i for i, name in enumerate(names) if key_counts[fold_case(name)] == 1}
    indices = [exact_indices.get(normalize_label(text), folded_indices.get(get_class_key(text))) for text in texts]
    if None in indices:
        code = indices.index(None)
        problem = f"the label {texts[code]!r} is none of the classes {', '.join(names)} (`class_names` sets them)"
        raise MicroError(f"{locate(int((codes == code).argmax()))}: {problem}", OMStatus.INVALID_DATA)
    return np.array(indices, np.int32)[codes]
