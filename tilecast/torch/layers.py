"""Linear layers that run on tilecast."""

from __future__ import annotations

from torch import Tensor, nn

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.torch.routing import route


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same arguments and state."""

    def forward(self, input: Tensor) -> Tensor:
        return route("linear", input, self.weight, self.bias)


def swap_linear(model: nn.Module) -> nn.Module:
    """Makes each `nn.Linear` of the model a `Linear`, in place, and returns the model.

    Subclasses are left alone, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    for module in model.modules():
        if type(module) is nn.Linear:
            # The same object, so hooks, tied weights and optimisers' references all hold.
            module.__class__ = Linear
    return model
