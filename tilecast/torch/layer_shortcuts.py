"""The shortest way from a layer to PyTorch's operator, for a call like the layer's last one."""

from __future__ import annotations

from dataclasses import dataclass
from threading import get_ident

from torch import Tensor

from tilecast.torch.reporting import Tally

# A shortcut does not see a layer change its type or device, so it ends after this many calls.
MOST_CALLS = 200
_MOST_LAYERS = 16384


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


# By each layer's id, so that no layer is kept alive, and none is pickled with its shortcut.
layer_shortcuts: dict[int, LayerShortcut] = {}


def add_layer_shortcut(layer: int, input: Tensor, tally: Tally) -> None:
    if len(layer_shortcuts) >= _MOST_LAYERS:
        layer_shortcuts.clear()
    layer_shortcuts[layer] = LayerShortcut(
        input.numel(), get_ident(), tally, input.is_cuda and bool(tally.offer)
    )
