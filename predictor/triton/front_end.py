"""Running Triton's front end alone, which gives a kernel's IR at a tenth of a compile's cost."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.triton.ir import Module

# The compiler's options that are applied after the front end, so that their values share its work.
_LATER_OPTIONS = frozenset(
    ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim")
) | {"kpack"}
_FILE = "tilecast-1.ttir"
# Stands in for an IR that differs with the later options.
_NOT_SHARED = "not shared"
_MOST_MODULES = 256
_modules: dict[str, Module | None] = {}


class Reading(NamedTuple):
    """A kernel's IR as it is specialised for one launch."""

    module: Module
    # For each parameter of the IR: the name of the argument that it comes from, and its value.
    names: tuple[str, ...]
    values: tuple[Any, ...]


class FrontEnd:
    """Reads one `triton.jit` function for one GPU, which need not be present."""

    def __init__(self, function: Any, hardware: Hardware) -> None:
        self._function = function
        self._backend = _backend(hardware.architecture, hardware.limits.warp_size)
        self._bind = _binder(function, self._backend)

    def identity(self, arguments: Mapping[str, Any]) -> str:
        """Returns text that is equal for launches which differ only in warps, stages and sizes."""
        _, specialisation, options = self._bind(**arguments)
        early = sorted((name, each) for name, each in options.items() if name not in _LATER_OPTIONS)
        # A function's name does not change with its source.
        sources = [getattr(each, "cache_key", "") for each in _leaves(specialisation)]
        return repr((specialisation, early, "".join(sources)))

    def read(self, arguments: Mapping[str, Any]) -> Reading:
        """`arguments` has the kernel's and the compiler's. It raises whatever Triton does."""
        bound, specialisation, options = self._bind(**arguments)
        key = f"{_build()} {self._backend.target} {self._function.cache_key}"
        key += self.identity(arguments)
        module = self._module(key, arguments, is_shared=True)
        module = module or self._module(key + repr(options), arguments, is_shared=False)
        found = [
            (name, leaf)
            for (name, value), (kind, _) in zip(bound.items(), specialisation, strict=True)
            for leaf in _parameters(kind, value)
        ]
        if not module or len(found) != len(module.parameters):
            raise ValueError("the IR's parameters are not the kernel's arguments")
        return Reading(module, tuple(name for name, _ in found), tuple(each for _, each in found))

    def _module(self, key: str, arguments: Mapping[str, Any], is_shared: bool) -> Module | None:
        from triton.runtime.cache import get_cache_manager

        key = hashlib.sha256(key.encode()).hexdigest()
        with suppress(KeyError):
            return _modules[key]
        folder = get_cache_manager(key)
        if path := folder.get_file(_FILE):
            with open(path) as file:
                text = file.read()
        else:
            text, read_later_options = self._text(arguments)
            text = _NOT_SHARED if is_shared and read_later_options else text
            with suppress(OSError):
                folder.put(text, _FILE, binary=False)
        if len(_modules) >= _MOST_MODULES:
            _modules.clear()
        module = _modules[key] = None if text == _NOT_SHARED else Module(text)
        return module

    def _text(self, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """Returns the IR, and whether the kernel asked for one of the later options."""
        from triton._C.libtriton import ir, passes
        from triton.compiler import ASTSource

        function, backend = self._function, self._backend
        options, *signature = function._pack_args(backend, arguments, *self._bind(**arguments))
        context, watched = ir.context(), _Watched(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        helpers = backend.get_codegen_implementation(options), backend.get_module_map()
        source = ASTSource(function, *signature)
        module = source.make_ir(backend.target, watched, *helpers, context)
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        # Later versions turn block pointers into plain ones in the front end itself.
        if rewrite := getattr(passes.ttir, "add_rewrite_tensor_pointer", None):
            rewrite(manager)
        passes.common.add_canonicalizer(manager)
        passes.ttir.add_combine(manager)
        passes.ttir.add_reorder_broadcast(manager)
        passes.common.add_cse(manager)
        passes.common.add_licm(manager)
        passes.common.add_symbol_dce(manager)
        manager.run(module, "tilecast")
        return module.str_nodebug(), bool(watched.asked & _LATER_OPTIONS)


class _Watched:
    """The compiler's options, with a record of those that were asked for."""

    # Checks for overflow are slow to generate, and are dropped again unless it is debugging.
    sanitize_overflow = False

    def __init__(self, options: Any) -> None:
        self._options, self.asked = options, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.asked.add(name)
        return getattr(self._options, name)


def _parameters(kind: Any, value: Any) -> Iterator[Any]:
    """Yields the values that an argument of this type becomes in the IR."""
    if isinstance(kind, tuple):
        for each in zip(kind, value, strict=True):
            yield from _parameters(*each)
    elif kind.startswith("tensordesc"):
        yield from (value, *value.shape, *value.strides)
    elif kind != "constexpr":
        yield value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


@cache
def _backend(architecture: str, warp_size: int) -> Any:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    if architecture.startswith("sm_"):
        return make_backend(GPUTarget("cuda", int(architecture.removeprefix("sm_")), warp_size))
    return make_backend(GPUTarget("hip", architecture, warp_size))


@lru_cache(maxsize=256)
def _binder(function: Any, backend: Any) -> Any:
    from triton.runtime.jit import create_function_from_signature

    return create_function_from_signature(function.signature, function.params, backend)


@cache
def _build() -> str:
    """Names this Triton by its library's size and date. Triton's own key takes a second."""
    import triton
    from triton._C import libtriton

    library = os.stat(libtriton.__file__)
    return f"{triton.__version__} {library.st_size} {library.st_mtime_ns}"
