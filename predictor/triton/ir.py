"""Parsing Triton's IR from its text, since its Python bindings do not show most attributes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

_NAME = r"%[\w.$-]+(?:#\d+)?"
_TYPE = r"tensor<[^ ]*>|!tt\.\w+<[^ ]*>|<[^ ]*>|\b(?:[su]?i|b?f|tf)\d\w*"
_STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
# Quoted text and attributes, which may contain anything.
_ATTRIBUTES = re.compile(r'"(?:[^"\\]|\\.)*"|\{[^{}"]*\}')


class Type(NamedTuple):
    """A value's type. A scalar has no `shape`, and a pointer's `element` is what it points to."""

    shape: tuple[int, ...]
    element: str
    # Also true of a tensor descriptor.
    is_pointer: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """The width of `element`."""
        return _bits(self.element)

    @property
    def is_index(self) -> bool:
        """Whether it holds addresses, whole numbers or truth values."""
        return self.is_pointer or self.element[0] in "isu"


@dataclass(eq=False, slots=True)
class Value:
    """The result of an operation, or an argument of a block, which has no `source`."""

    type: Type
    source: Operation | None = field(default=None, repr=False)
    users: list[Operation] = field(default_factory=list, repr=False)


@dataclass(eq=False, slots=True)
class Block:
    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Operation:
    # Without its dialect, as in "addi" or "load".
    name: str
    # The rest of its first and last lines.
    text: str
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)

    def number(self, attribute: str) -> int | None:
        """Returns a whole-number attribute, or the largest of a list of them."""
        found = re.search(rf"{attribute} = (?:dense<)?\[?(-?\d+(?:, \d+)*)", self.text)
        return max(map(int, found[1].split(","))) if found else None

    def inner(self) -> Iterator[Operation]:
        """Yields every operation inside it, at any depth."""
        for block in (block for region in self.regions for block in region):
            for operation in block.operations:
                yield operation
                yield from operation.inner()

    def jumps(self) -> list[tuple[str, list[Value]]]:
        """Returns each label that a branch may go to, with the values that it passes."""
        rest, found = self.operands[self.name == "cond_br" :], []
        for label, passed in re.findall(r"(\^\w+)(\([^:]*)?", self.text):
            count = passed.count("%")
            found.append((label, rest[:count]))
            rest = rest[count:]
        return found


class Module:
    """A kernel's IR, and that of the functions which it calls without inlining them."""

    def __init__(self, text: str) -> None:
        self.functions = _Parser(text).functions()
        self.kernel = next(each for each in self.functions if each.text.startswith(" public"))

    @property
    def parameters(self) -> list[Value]:
        return self.kernel.regions[0][0].arguments

    @cached_property
    def divisors(self) -> list[int]:
        """What the compiler knows each parameter to be a multiple of. A pointer's is in bytes."""
        hints = (re.search(r"divisibility = (\d+)", each) for each in self.kernel.text.split("%"))
        return [int(hint[1]) if hint else 1 for hint in hints][1:]


class _Parser:
    def __init__(self, text: str) -> None:
        lines = (line.strip() for line in text.splitlines())
        self._lines = (line for line in lines if line and not line.startswith(("#", "module")))
        # Sibling regions reuse names, so a name means its latest definition. Only a branch
        # can make a use come first in the text.
        self._values: dict[str, Value] = {}
        self._early: dict[str, Value] = {}

    def functions(self) -> list[Operation]:
        return [self._operation(line) for line in self._lines if line.startswith("tt.func")]

    def _operation(self, line: str) -> Operation:
        if not (parts := _STATEMENT.fullmatch(line)):
            raise ValueError(f"cannot parse {line!r}")
        name, text = parts[2].rpartition(".")[2], parts[3]
        plain = _ATTRIBUTES.sub("", text)
        names, arguments = re.findall(_NAME, plain), []
        if name == "func":
            self._values.clear()
            names, arguments = [], self._arguments(plain)
        elif name in ("for", "while"):
            defined = re.findall(rf"({_NAME}) =", plain)
            names = [each for each in names if each not in defined]
        operation = Operation(name, text, [self._use(each) for each in names])
        if name in ("for", "while"):
            starts = operation.operands[2:] if name == "for" else operation.operands
            pairs = zip(defined, starts, strict=True)
            arguments = [self._define(each, start.type) for each, start in pairs]
        for operand in operation.operands:
            operand.users.append(operation)
        while line.endswith("{"):
            region, line = self._region(arguments)
            operation.regions.append(region)
            operation.text, arguments = operation.text + line, []
        if parts[1]:
            self._results(operation, parts[1], line if line.startswith("}) :") else plain)
        return operation

    def _region(self, arguments: list[Value]) -> tuple[list[Block], str]:
        """Returns the blocks up to a closing brace, and the line that has it."""
        blocks = [Block("", arguments)]
        for line in self._lines:
            if line.startswith("}"):
                return blocks, line
            if line.startswith("^"):
                blocks = [each for each in blocks if each.operations]
                blocks.append(Block(re.split("[(:]", line)[0], self._arguments(line)))
            else:
                blocks[-1].operations.append(self._operation(line))
        raise ValueError("a region does not end")

    def _arguments(self, text: str) -> list[Value]:
        found = re.findall(rf"({_NAME}): ({_TYPE})", text)
        return [self._define(name, _type(kind)) for name, kind in found]

    def _results(self, operation: Operation, written: str, signature: str) -> None:
        names: list[str] = []
        for name, _, count in (each.strip().partition(":") for each in written.split(",")):
            names += [f"{name}#{at}" for at in range(int(count))] if count else [name]
        for name, kind in zip(names, _result_types(operation, signature, len(names)), strict=True):
            operation.results.append(value := self._define(name, kind))
            value.source = operation

    def _use(self, name: str) -> Value:
        return self._values.get(name) or self._early.setdefault(name, Value(Type((), "i32")))

    def _define(self, name: str, kind: Type) -> Value:
        value = self._values[name] = self._early.pop(name, Value(kind))
        value.type = kind
        return value


def _result_types(operation: Operation, signature: str, count: int) -> list[Type]:
    name, operands = operation.name, operation.operands
    if name in ("cmpi", "cmpf"):
        return [Type(operands[0].type.shape, "i1")]
    if name == "load":
        shape, element, _ = operands[0].type
        return [_type(element)._replace(shape=shape)]
    if name in ("addptr", "advance"):
        return [operands[0].type]
    if name.startswith("make_tensor_desc"):
        return [operands[0].type._replace(shape=())]
    after = signature.partition("->")[2] or signature.rpartition(" : ")[2]
    types = [_type(each) for each in re.findall(_TYPE, after)] or [Type((), "i1")]
    if name in ("for", "if", "while"):
        return types[:count]
    return types[-count:] if len(types) >= count else types[-1:] * count


@lru_cache(maxsize=64)
def _bits(element: str) -> int:
    width = re.search(r"\d+", element)
    return int(width[0]) if width and "ptr" not in element else 64


@lru_cache(maxsize=1024)
def _type(text: str) -> Type:
    shape: tuple[int, ...] = ()
    if tile := re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text):
        shape, text = tuple(map(int, tile[1].split("x")[:-1])), tile[2]
    if pointer := re.fullmatch(r"!tt\.ptr<(.*)>", text):
        return Type(shape, pointer[1], True)
    if descriptor := re.match(r"!tt\.tensordesc<(?:tensor<)?(?:\d+x)*(\w+)", text):
        return Type((), descriptor[1], True)
    return Type(shape, text)
