"""Undoing what one call of a model changes: tensors, attributes and random state."""

from __future__ import annotations

import inspect
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tilecast.bench.arrays.tensors import fits_storage, has_own_memory, span_of

# Their objects, such as queues, loggers and kernel caches, belong to the process and not a model.
_SHARED_PACKAGES = (sys.stdlib_module_names - {"__main__", "test"}) | {"tilecast", "triton"}


@contextmanager
def changes_undone(*roots: object) -> Iterator[None]:
    """Restores the roots, and every tensor, module and optimiser that this thread uses."""
    with ExitStack() as undo:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        snapshot, thread = _Snapshot(undo), threading.get_ident()
        snapshot.save(*roots)

        def save_on_use(user: object, *_: object) -> None:
            if threading.get_ident() == thread:
                snapshot.save(user)

        with (
            nn.modules.module.register_module_forward_pre_hook(save_on_use),
            register_optimizer_step_pre_hook(save_on_use),
            warnings.catch_warnings(),
            snapshot,
        ):
            # A compiled module warns that the hook fires twice for it, which is harmless here.
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            yield


class _Snapshot(TorchFunctionMode):
    """Saves each object when it is first used, since a call can reach tensors in no module."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        # By id. Holding each object keeps its id from being reused.
        self._saved: dict[int, object] = {}
        # Tensors and storages that the call made. They need no saving, and must not be kept alive.
        self._new = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = tree_leaves((args, kwargs))
        self.save(*(each for each in given if isinstance(each, Tensor | torch.Generator)))
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            for made in tree_leaves(result):
                if isinstance(made, Tensor):
                    self._new[made] = True
                    if has_own_memory(made) and id(made.untyped_storage()) not in self._saved:
                        self._new[made.untyped_storage()] = True
        return result

    def save(self, *roots: object) -> None:
        pending = list(roots)
        with torch._C.DisableTorchFunction():
            while pending:
                each = pending.pop()
                if id(each) not in self._saved and not self._is_new(each):
                    self._saved[id(each)] = each
                    pending += self._save_one(each)

    def _is_new(self, x: object) -> bool:
        return isinstance(x, Tensor) and (
            x in self._new or (has_own_memory(x) and x.untyped_storage() in self._new)
        )

    def _save_one(self, x: Any) -> list[object]:
        """Arranges to restore one object, and returns those that it holds."""
        later = self._undo.callback
        if isinstance(x, Tensor):
            return self._save_tensor(x)
        if isinstance(x, dict | list | set | deque):
            later(_refill, x, before := _contents(x))
            return [*before, getattr(x, "__dict__", None)]
        if isinstance(x, torch.Generator | np.random.RandomState):
            later(x.set_state, x.get_state())
        elif isinstance(x, np.random.Generator):
            later(setattr, x.bit_generator, "state", x.bit_generator.state)
        elif type(x) is random.Random:
            later(x.setstate, x.getstate())
        elif type(x) is np.ndarray and x.flags.writeable:
            later(np.copyto, x, x.copy())
        elif isinstance(x, nn.Module):
            # A lazy module changes its class on its first call.
            later(object.__setattr__, x, "__class__", type(x))
            # A scripted module keeps its tensors outside its attributes.
            return [vars(x), *x.parameters(False), *x.buffers(False), *x.children()]
        return _held_by(x)

    def _save_tensor(self, tensor: Any) -> list[object]:
        later = self._undo.callback
        held = [vars(tensor), tensor.grad if tensor.is_leaf else None]
        if not tensor.is_inference():
            # A backward pass that is still to come refuses a tensor whose version has moved.
            later(torch._C._autograd._unsafe_set_version_counter, [tensor], [tensor._version])
        if tensor.is_leaf:
            later(_restore_leaf, tensor, tensor.requires_grad, tensor.grad)
        if has_own_memory(tensor):
            storage = tensor.untyped_storage()
            self._saved[id(storage)] = storage
            later(_restore_view, tensor, type(tensor), tensor.data)
            if tensor.numel() and fits_storage(tensor) and not tensor._is_zerotensor():
                # On the host, since a GPU may have no room for a second model.
                later(_restore_bytes, tensor.data, _bytes(tensor).to("cpu", copy=True))
        elif hasattr(tensor, "__tensor_flatten__"):
            held += (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif tensor.layout != torch.strided:
            later(_restore_sparse, tensor, tensor.detach().clone())
        return held


def _held_by(x: Any) -> list[object]:
    if isinstance(x, tuple):
        return list(x)
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if inspect.ismethod(x):
        return [x.__self__]
    if inspect.isfunction(x):
        # No hook sees a module that is used through a method, as in `model.generate(x)`.
        named = [*map(x.__globals__.get, x.__code__.co_names), *_closure(x)]
        return [each for each in named if isinstance(each, nn.Module)]
    is_shared = type(x).__module__.partition(".")[0] in _SHARED_PACKAGES
    if isinstance(x, type) or (is_shared and not isinstance(x, SimpleNamespace)):
        return []
    return [getattr(x, "__dict__", None)]


def _closure(function: Callable[..., object]) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _contents(container: Any) -> list[Any]:
    """Lists a container's items. For a dict, keys and values alternate."""
    if isinstance(container, dict):
        # The items are copied first, since another thread may add one during the loop.
        return [each for pair in list(container.items()) for each in pair]
    return list(container)


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return list(map(id, these)) == list(map(id, those))


def _refill(container: Any, before: list[Any]) -> None:
    if _are_same(now := _contents(container), before):
        return
    if type(container) is dict and _are_same(now[: len(before) : 2], before[::2]):
        # The old keys still come first, so only the new ones need to go. Emptying the dict could
        # take the attributes from a layer that another thread is running.
        for added in now[len(before) :: 2]:
            container.pop(added, None)
    else:
        container.clear()
    if isinstance(container, dict):
        for key, value in zip(before[::2], before[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


def _restore_leaf(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf:
        # An in-place operation joined it to the call's graph. A view cannot be detached in place.
        if tensor._is_view():
            return
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    if tensor.grad is not grad:
        tensor.grad = grad


def _restore_view(tensor: Tensor, kind: type[Tensor], data: Tensor) -> None:
    """Undoes `tensor.data = ...`, a change of shape, and a lazy parameter's first use."""
    with torch._C.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()):
        if _placement(tensor) != _placement(data):
            tensor.data = data
        tensor.__class__ = kind


def _placement(x: Tensor) -> tuple[object, ...]:
    return x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride(), x.dtype


def _restore_bytes(data: Tensor, copy: Tensor) -> None:
    # Memory that is unchanged may be a read-only mapping of a file.
    if not torch.equal((now := _bytes(data)).cpu(), copy):
        now.copy_(copy)


def _bytes(tensor: Tensor) -> Tensor:
    """Views the memory under a tensor as bytes. If its storage was freed, it is allocated again."""
    start, size = (tensor.itemsize * each for each in (tensor.storage_offset(), span_of(tensor)))
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (size,), (1,))


def _restore_sparse(tensor: Tensor, copy: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(copy)
