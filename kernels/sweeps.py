"""From a user's settings for a family's knobs to candidates."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tilecast.hardware_models.errors import InvalidInputError, TilecastWarning
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.family import PRIME, Family
from tilecast.kernels.family_checks import check_family

_MOST_SILENT_POINTS, _MOST_POINTS = 1_000, 10_000


def swept(family: Family, settings: Mapping[str, Any]) -> list[Candidate]:
    check_family(family)
    axes = {}
    for knob, given in settings.items():
        if knob == PRIME:
            _warn(f"{family.name}.sweep: the knob {PRIME} is reserved and was removed; see priming")
        elif values := _legal(family, knob, given):
            axes[knob] = values
        else:
            _warn(f"{family.name}.sweep: {knob} has no values, so it keeps its default")
    count = math.prod(map(len, axes.values()))
    if count > _MOST_POINTS:
        raise InvalidInputError(
            f"this sweep of {family.name} has {count:,} points and the limit is "
            f"{_MOST_POINTS:,}; fix some knobs, or give fewer values"
        )
    if count > _MOST_SILENT_POINTS:
        _warn(f"this sweep of {family.name} has {count:,} points; timing them all will be slow")
    defaults = {knob: values[0] for knob, values in family.knobs.items()}
    points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
    return [Candidate(family, tuple((defaults | point).values())) for point in points]


def _legal(family: Family, knob: str, given: Any) -> list[Any]:
    """Without repeats, and as the family spells them."""
    if (legal := family.knobs.get(knob)) is None:
        known = ", ".join(family.knobs) or "none"
        raise InvalidInputError(f"{family.name} has no knob {knob!r}; its knobs are {known}")
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for value in values:
        if value not in legal:
            shown = ", ".join(map(repr, legal[:12])) + (", ..." if len(legal) > 12 else "")
            raise InvalidInputError(
                f"{knob}={value!r} is out of range for {family.name}; use one of {shown}"
            )
    return list(dict.fromkeys(legal[legal.index(value)] for value in values))


def _warn(message: str) -> None:
    warnings.warn(message, TilecastWarning, stacklevel=4)
