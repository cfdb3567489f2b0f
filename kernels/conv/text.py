"""Reading the short form of a convolution, which `str(Conv)` writes."""

from __future__ import annotations

import re
from typing import Any

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.conv.problem import SHORT_DIRECTIONS, Conv, Extents
from tilecast.kernels.dtypes import dtype_name

_EXAMPLE = "'conv 32x64x56x56 128x3x3 stride=2 padding=1'"
_EXTENTS = re.compile(r"[0-9]{1,15}(?:[x×*][0-9]{1,15})*")  # noqa: RUF001
_NUMBERED = ("stride", "padding", "dilation", "output_padding", "groups")
_WORDS = {
    **dict.fromkeys((*SHORT_DIRECTIONS, *SHORT_DIRECTIONS.values()), "direction"),
    **dict.fromkeys(("nchw", "nhwc", "ncdhw", "ndhwc"), "layout"),
}


def conv_from_text(text: str, **defaults: Any) -> Conv:
    """`conv NxCxHxW KxRxS`, and then settings in any order and letter case.

    `defaults` are arguments of `Conv`, for what the text leaves out. One that is None is ignored.
    """
    words = re.sub(r"\s*=\s*", "=", text.lower()).split()
    words = words[words[:1] == ["conv"] :]
    if len(words) < 2 or not all(map(_EXTENTS.fullmatch, words[:2])):
        raise InvalidInputError(
            f"{text.strip()[:60]!r} is not a convolution; give the input as NxCxHxW and the "
            f"filters as KxRxS, like {_EXAMPLE}"
        )
    image, filters = _extents(words[0]), _extents(words[1])
    if len(image) not in (4, 5) or len(filters) != len(image) - 1:
        raise InvalidInputError(
            f"the shapes {words[0][:40]} and {words[1][:40]} do not go together; "
            "give NxCxHxW and KxRxS, or NxCxDxHxW and KxTxRxS"
        )
    given: dict[str, Any] = {}
    for name, value in map(_setting, words[2:]):
        if given.setdefault(name, value) != value:
            raise InvalidInputError(f"the convolution's {name} is given twice; leave one out")
    settings = {name: value for name, value in defaults.items() if value is not None} | given
    return Conv(image[0], image[1], image[2:], filters[0], filters[1:], **settings)


def _extents(word: str) -> Extents:
    return tuple(map(int, re.findall("[0-9]+", word)))


def _setting(word: str) -> tuple[str, object]:
    name, equals, value = word.partition("=")
    name = name.replace("-", "_")
    if equals and name in _NUMBERED:
        if not _EXTENTS.fullmatch(value):
            raise InvalidInputError(f"{name} is {value[:40]!r}; give whole numbers, like 2 or 2x1")
        numbers = _extents(value)
        return name, numbers if len(numbers) > 1 else numbers[0]
    if equals and name in ("dtype", "layout", "direction"):
        return name, value
    if word == "transposed":
        return word, True
    if not equals and name in _WORDS:
        return _WORDS[name], name
    try:
        return "dtype", dtype_name(word)
    except InvalidInputError:
        raise InvalidInputError(
            f"unknown word {word[:40]!r} in a convolution; give {'=, '.join(_NUMBERED)}=, "
            "transposed, a dtype, a layout or a direction"
        ) from None
