"""The convolution problem."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.dtypes import dtype_name
from tilecast.kernels.problem import MAX_ELEMENTS, Array, Operand, size_class

if TYPE_CHECKING:
    from tilecast.kernels.launch import Launch

Extents = tuple[int, ...]
FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS = DIRECTIONS = (
    "forward",
    "backward_data",
    "backward_weights",
)
CONV_DTYPES = ("fp16", "bf16", "fp32")
# The tensors that a kernel knows as `a`, `b` and `c`. It reads the first two and writes the third.
ROLES = {
    FORWARD: ("x", "w", "y"),
    BACKWARD_DATA: ("y", "w", "x"),
    BACKWARD_WEIGHTS: ("x", "y", "w"),
}
SHORT_DIRECTIONS = {FORWARD: "fwd", BACKWARD_DATA: "bwd", BACKWARD_WEIGHTS: "wrw"}
# Vendors' libraries take a stride, a padding and a dilation as 32-bit integers.
_LARGEST_STEP = 2**31 - 1
_LAYOUTS = {"NCHW": "NCHW", "NHWC": "NHWC", "NCDHW": "NCHW", "NDHWC": "NHWC"}
_EXAMPLE = "'conv 32x64x56x56 128x3x3 stride=2 padding=1'"
_EXTENTS = re.compile(r"[0-9]{1,15}(?:[x×*][0-9]{1,15})*")  # noqa: RUF001
_NUMBERED = ("stride", "padding", "dilation", "output_padding", "groups")
_WORDS = {
    **dict.fromkeys((*SHORT_DIRECTIONS, *SHORT_DIRECTIONS.values()), "direction"),
    **dict.fromkeys(("nchw", "nhwc", "ncdhw", "ndhwc"), "layout"),
}


class ConvVariant(NamedTuple):
    """The settings in which convolutions must agree to have much the same candidates."""

    direction: str
    layout: str
    dtype: str | None


@dataclass(frozen=True, init=False)
class Conv(Contraction):
    """`n` images of `c` channels and `size` pixels, through `k` filters of `filter` taps.

    `c`, `k` and `size` are those of the forward pass whatever the `direction`, and count every
    group. A single number stands for each dimension, and three sizes make it 3-D. With `NHWC`,
    the images and the filters are stored with their channels last. The rest is as in PyTorch.
    """

    n: int
    c: int
    size: Extents
    k: int
    filter: Extents
    stride: Extents
    padding: Extents
    dilation: Extents
    groups: int
    direction: str
    layout: str
    dtype: str | None
    transposed: bool
    output_padding: Extents

    op = "conv"

    def __init__(
        self,
        n: int,
        c: int,
        size: int | Sequence[int],
        k: int,
        filter: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        direction: str = FORWARD,
        layout: str = "NCHW",
        dtype: object = None,
        transposed: bool = False,
        output_padding: int | Sequence[int] = 0,
    ) -> None:
        rank = len(size) if isinstance(size, Sequence) else 2
        if rank not in (2, 3):
            raise InvalidInputError(f"size is {size!r}; give 2 or 3 extents, with 1 for a flat one")
        own = self.__dict__
        own |= {name: _count(name, v) for name, v in (("n", n), ("c", c), ("k", k))}
        own["groups"], own["transposed"] = _count("groups", groups), bool(transposed)
        own["size"], own["filter"] = _extents("size", size, rank), _extents("filter", filter, rank)
        own["stride"] = _extents("stride", stride, rank)
        own["dilation"] = _extents("dilation", dilation, rank)
        own["padding"] = _extents("padding", padding, rank, least=0)
        own["output_padding"] = _extents("output_padding", output_padding, rank, least=0)
        own["direction"], own["layout"] = _direction(direction), _layout(layout)
        own["dtype"] = None if dtype is None else _dtype(dtype)
        self._check()
        own["cache_key"] = tuple(own[field.name] for field in fields(self))

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def _check(self) -> None:
        if self.c % self.groups or self.k % self.groups:
            raise InvalidInputError(
                f"{self.groups} groups do not divide c={self.c} and k={self.k}; "
                "both count every group"
            )
        for name in ("stride", "padding", "dilation"):
            if max(getattr(self, name)) > _LARGEST_STEP:
                raise InvalidInputError(f"the {name} is 2^31 or more; check it")
        steps = zip(self.output_padding, self.stride, self.dilation, strict=True)
        if any(extra >= (max(pair) if self.transposed else 1) for extra, *pair in steps):
            raise InvalidInputError(
                "output_padding is for a transposed convolution, and must be less than the stride "
                "or the dilation"
            )
        if min(self.out_size) < 1:
            raise InvalidInputError(
                f"a {_crossed(self.filter)} filter leaves no output of a {_crossed(self.size)} "
                "image; check the padding and the dilation"
            )
        if max(self.elements.values()) > MAX_ELEMENTS:
            raise InvalidInputError("these sizes give a tensor of over 2^40 elements; check them")

    @cached_property
    def out_size(self) -> Extents:
        spans = (gap * (taps - 1) + 1 for gap, taps in zip(self.dilation, self.filter, strict=True))
        axes = zip(self.size, spans, self.padding, self.stride, self.output_padding, strict=True)
        if self.transposed:
            return tuple(
                (x - 1) * step + span - 2 * pad + more for x, span, pad, step, more in axes
            )
        return tuple((x + 2 * pad - span) // step + 1 for x, span, pad, step, _ in axes)

    @cached_property
    def shapes(self) -> dict[str, Extents]:
        """The input `x`, the filters `w` and the output `y`, as they are stored."""
        outer, inner = (self.c, self.k) if self.transposed else (self.k, self.c)
        tensors = {
            "x": (self.n, self.c, self.size),
            "w": (outer, inner // self.groups, self.filter),
            "y": (self.n, self.k, self.out_size),
        }
        if self.layout == "NHWC":
            return {name: (count, *rest, depth) for name, (count, depth, rest) in tensors.items()}
        return {name: (count, depth, *rest) for name, (count, depth, rest) in tensors.items()}

    @cached_property
    def elements(self) -> dict[str, int]:
        """The number of elements in `x`, `w` and `y`."""
        return {name: math.prod(shape) for name, shape in self.shapes.items()}

    @property
    def roles(self) -> tuple[str, str, str]:
        """The names, among `x`, `w` and `y`, of the operands `a`, `b` and `c`."""
        return ROLES[self.direction]

    @property
    def flops(self) -> int:
        image, channels = ("x", self.c) if self.transposed else ("y", self.k)
        return 2 * self.elements[image] // channels * self.elements["w"]

    @property
    def terms(self) -> int:
        """The most products that add up to one element of the result."""
        if self.direction == BACKWARD_WEIGHTS:
            return self.n * math.prod(self.size if self.transposed else self.out_size)
        summed = self.c if self.direction == FORWARD else self.k
        return summed // self.groups * math.prod(self.filter)

    @property
    def is_plain(self) -> bool:
        """Whether it is 2-D and not transposed, which is what tilecast's own kernels take."""
        return len(self.size) == 2 and not self.transposed

    @cached_property
    def operands(self) -> dict[str, Operand]:
        shapes, (first, second, written) = self.shapes, self.roles
        return {
            "a": Operand(shapes[first], self.dtype, keyword=first),
            "b": Operand(shapes[second], self.dtype, keyword=second),
            "c": Operand(shapes[written], self.dtype, "output", keyword=written),
        }

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (self.k,) if self.layout == "NHWC" else (self.k, *(1 for _ in self.size))

    def reference(self, a: Array, b: Array) -> Array:
        from tilecast.kernels.conv.reference import conv_reference

        return np.asarray(conv_reference(self, a, b))

    def reference_launches(self) -> list[Launch]:
        from tilecast.kernels.conv.reference import reference_launch
        from tilecast.kernels.testbed import fill_buffer

        zero = fill_buffer("expected", "fp32", self.operands["c"].size, 0.0)
        return [zero, reference_launch(self)]

    @classmethod
    def probes(cls) -> list[Self]:
        return [
            cls(1, 8, 8, 8, taps, dtype="fp32", layout=layout, direction=direction)
            for direction in DIRECTIONS
            for layout in ("NHWC", "NCHW")
            for taps in (1, 3)
        ]

    def shrunk(self) -> Self:
        axes = zip(self.size, self.filter, self.dilation, self.padding, strict=True)
        size = tuple(min(side, 16 + taps * gap + 2 * pad) for side, taps, gap, pad in axes)
        return replace(self, n=min(self.n, 2), size=size)

    @property
    def key(self) -> str:
        return str(self)

    @classmethod
    def from_key(cls, key: str) -> Self:
        return cls(**parse_short_form(key))

    @classmethod
    def key_fields(cls, key: str) -> dict[str, str]:
        return {"convolution": key}

    @property
    def kind(self) -> str:
        """Its direction, because each direction has families of its own."""
        return self.direction

    @property
    def variant(self) -> ConvVariant:
        return ConvVariant(self.direction, self.layout, self.dtype)

    @property
    def bucket(self) -> Hashable:
        """Channels and window must match exactly, while the batch and the image size may vary."""
        window = (self.filter, self.stride, self.padding, self.dilation, self.transposed)
        sizes = map(size_class, (self.n, *self.size))
        return (*self.variant, self.c, self.k, self.groups, *window, *sizes)

    @property
    def sizes(self) -> dict[str, int]:
        return {"c": self.c, "k": self.k, "pixels": self.n * math.prod(self.size)}

    @property
    def coordinates(self) -> tuple[float | str, ...]:
        areas = map(math.prod, (self.size, self.filter, self.stride))
        return (self.n, self.c, self.k, self.groups, *areas, *map(str, self.variant))

    def __str__(self) -> str:
        """Returns the short form that the command line takes. Stored files depend on this text."""
        words = ["conv", _crossed((self.n, self.c, *self.size)), _crossed((self.k, *self.filter))]
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0)):
            if (values := set(extents := getattr(self, name))) != {usual}:
                words.append(f"{name}={_crossed(extents[:1] if len(values) == 1 else extents)}")
        words += [f"groups={self.groups}"] * (self.groups > 1) + ["transposed"] * self.transposed
        return " ".join(filter(None, [*words, self.dtype, self.layout, self.direction]))


def _crossed(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents))


def _count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise InvalidInputError(f"{name} is {value!r}; give a whole number of {least} or more")
    return int(value)


def _extents(name: str, given: Any, rank: int, least: int = 1) -> Extents:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return (_count(name, given, least),) * rank
    if len(given) != rank:
        raise InvalidInputError(f"{name} is {given!r}; give one number, or {rank} as for the size")
    return tuple(_count(name, value, least) for value in given)


def _direction(given: object) -> str:
    name = str(given).strip().lower().replace("-", "_")
    for direction, short in SHORT_DIRECTIONS.items():
        if name in (direction, short):
            return direction
    raise InvalidInputError(f"unknown direction {given!r}; use one of {', '.join(DIRECTIONS)}")


def _layout(given: object) -> str:
    if (layout := _LAYOUTS.get(str(given).strip().upper())) is None:
        raise InvalidInputError(f"unknown layout {given!r} for a convolution; use NCHW or NHWC")
    return layout


def _dtype(given: object) -> str:
    if (name := dtype_name(given)) not in CONV_DTYPES:
        raise InvalidInputError(f"a convolution cannot be {name}; use {', '.join(CONV_DTYPES)}")
    return name


def parse_short_form(text: str) -> dict[str, Any]:
    """Returns the arguments of `Conv` that the text `conv NxCxHxW KxRxS [SETTING...]` gives."""
    words = re.sub(r"\s*=\s*", "=", text.lower()).split()
    words = words[words[:1] == ["conv"] :]
    if len(words) < 2 or not all(map(_EXTENTS.fullmatch, words[:2])):
        raise InvalidInputError(
            f"{text.strip()[:60]!r} is not a convolution; give the input as NxCxHxW and the "
            f"filters as KxRxS, like {_EXAMPLE}"
        )
    image, filters = _numbers(words[0]), _numbers(words[1])
    if len(image) not in (4, 5) or len(filters) != len(image) - 1:
        raise InvalidInputError(
            f"the shapes {words[0][:40]} and {words[1][:40]} do not go together; "
            "give NxCxHxW and KxRxS, or NxCxDxHxW and KxTxRxS"
        )
    given: dict[str, Any] = {}
    for name, value in map(_setting, words[2:]):
        if given.setdefault(name, value) != value:
            raise InvalidInputError(f"the convolution's {name} is given twice; leave one out")
    sizes = {"n": image[0], "c": image[1], "size": image[2:]}
    return given | sizes | {"k": filters[0], "filter": filters[1:]}


def _numbers(word: str) -> Extents:
    return tuple(map(int, re.findall("[0-9]+", word)))


def _setting(word: str) -> tuple[str, object]:
    name, equals, value = word.partition("=")
    name = name.replace("-", "_")
    if equals and name in _NUMBERED:
        if not _EXTENTS.fullmatch(value):
            raise InvalidInputError(f"{name} is {value[:40]!r}; give whole numbers, like 2 or 2x1")
        numbers = _numbers(value)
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


def conv_from_text(text: str, **defaults: Any) -> Conv:
    """Reads `conv NxCxHxW KxRxS`, followed by settings in any order and letter case.

    `defaults` are arguments of `Conv`, for what the text leaves out. One that is None is ignored.
    """
    given = {name: value for name, value in defaults.items() if value is not None}
    return Conv(**given | parse_short_form(text))
