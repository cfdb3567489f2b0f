"""JSON with a limit on its depth."""

from __future__ import annotations

import json
from typing import Any

from tilecast.files.plain_yaml import DEEPEST
from tilecast.hardware_models.errors import InvalidInputError


def parse_json(text: str) -> Any:
    try:
        document = json.loads(text)
        shallow = text.count("{") + text.count("[") <= DEEPEST or _is_shallow(document)
    except RecursionError:
        shallow = False
    except ValueError as error:
        raise InvalidInputError(f"not valid JSON ({error})") from None
    if not shallow:
        raise InvalidInputError(f"nested more than {DEEPEST} deep")
    return document


def _is_shallow(document: Any) -> bool:
    level: list[Any] = [[document]]
    for _ in range(DEEPEST + 1):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inside for value in values if isinstance(value, list | dict)]
    return not level
