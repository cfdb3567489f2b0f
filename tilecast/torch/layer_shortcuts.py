"""The shortest way from a layer to PyTorch's operator, for a call like the layer's last one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from threading import get_ident

from torch import Tensor, nn

from tilecast.torch.reporting import Tally

# A shortcut does not see a layer change its type or device, so it ends after this many calls.
MOST_CALLS = 200
# The list below outlives the layers, so it is emptied at this length.
_MOST_SHORTCUTS = 16384


@dataclass(slots=True)
class LayerShortcut:
    """Says that a layer's calls stay with PyTorch, whose operator is right for any operands.

    Calls that may need gradients get none: checkpointing repeats one, and expects the same way.
    """

    elements: int
    # Another thread's call must be seen, since it warms that thread up for a capture.
    thread: int
    tally: Tally
    # Whether a graph would gain from a kernel that is too short for an eager call.
    has_kernel: bool
    calls_left: int = MOST_CALLS

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A deep copy or a pickle of the layer gets no shortcut.

        An empty set stands in: it is false, like None, and `torch.load` accepts it as safe.
        """
        return set, ()


# Every shortcut that a layer may hold, so that new settings can end them all.
_given: list[LayerShortcut] = []


def add_layer_shortcut(layer: nn.Module, input: Tensor, tally: Tally) -> None:
    """The layer holds it, since an attribute is quicker to read than a table of layers."""
    if len(_given) >= _MOST_SHORTCUTS:
        end_layer_shortcuts()
    shortcut = LayerShortcut(input.numel(), get_ident(), tally, input.is_cuda and bool(tally.offer))
    _given.append(shortcut)
    vars(layer)["_shortcut"] = shortcut


def end_layer_shortcuts() -> None:
    # Another thread may be emptying the list too.
    with suppress(IndexError):
        while True:
            _given.pop().calls_left = 0
