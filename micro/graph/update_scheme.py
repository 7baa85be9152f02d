"""An update scheme says how much of each layer trains: its bias alone, or a fraction of its input channels too."""

import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from micro.base.errors import require

type UpdateScheme = Mapping[str | int, str | float]  # from a layer's name or position to BIAS or a fraction

BIAS = "bias"
AUTO = "auto"  # in place of a scheme: select one from the data
ALL = "all"  # in place of a scheme: ignore the one that the model carries


def validate_update_scheme(scheme: Any) -> UpdateScheme:
    """Returns a copy in canonical form. A key of digits is a position, since JSON has no integer keys."""
    message = f'`update_scheme` must map at least one layer to "bias" or a fraction, and is {scheme!r:.80}'
    require(isinstance(scheme, Mapping) and scheme, message)
    validated: dict[str | int, str | float] = {}
    for key, share in scheme.items():
        is_key = isinstance(key, str | Integral) and not isinstance(key, bool)
        require(is_key, f"`update_scheme` has the key {key!r:.80}; expected a layer's name or position")
        is_bias = isinstance(share, str) and share == BIAS
        is_fraction = isinstance(share, Real) and not isinstance(share, bool) and share <= 1 and float(share) > 0
        message = f'`update_scheme` has {share!r:.80} for layer {key!r}; expected "bias" or a fraction in (0, 1]'
        require(is_bias or is_fraction, message)
        layer = int(key) if re.fullmatch(r"-?[0-9]{1,9}", str(key)) else str(key)
        require(layer not in validated, f"`update_scheme` lists layer {layer!r} twice")
        validated[layer] = BIAS if is_bias else float(share)
    return validated


def count_trained_channels(fraction: float, channel_count: int) -> int:
    return max(1, round(fraction * channel_count))
