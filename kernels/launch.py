"""Compile Triton kernels ahead of time, and launch them on raw pointers.

`@triton.jit` costs the host 15 µs a launch on an H100 machine, most of it spent working out what a
plan already knows. Here a kernel is specialised once, and a launch only passes integers.
"""

import functools
import gc
import hashlib
import linecache
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..ir.symbolic import hint
from .support import interpreting, loading

_HEADER = "import triton.language as tl\nfrom triton.language.extra import libdevice\n\n"
_interpreter = threading.Lock()  # it patches `triton.language` while it runs
_POINTEES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}


@dataclass(frozen=True)
class Launch:
    """A kernel function, whose parameters are pointers, then scalars, then constants."""

    function: Callable[..., None]
    dtypes: tuple[torch.dtype, ...]
    scalars: tuple[int | float, ...]
    programs: int
    warps: int = 4
    constants: tuple[int | bool, ...] = ()


class Kernel(Protocol):
    """An operation with two bodies. Both take their input tensors, then their outputs."""

    @property
    def reference_workspace(self) -> int:
        """Bytes of temporaries that the PyTorch body needs."""

    def reference(self, *tensors: torch.Tensor) -> None: ...

    def launch(self) -> Launch: ...


def supports(dtypes: Iterable[torch.dtype]) -> bool:
    return all(dtype in _POINTEES for dtype in dtypes)


@functools.cache
def define(source: str) -> Callable[..., None]:
    """The function `kernel` in some generated source."""
    # Triton reads a kernel's text through `inspect`, which looks in `linecache`.
    name = "memopt_" + hashlib.sha256(source.encode()).hexdigest()[:12]
    text = _HEADER + source.replace("def kernel(", f"def {name}(")
    path = f"<{name}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(text, path, "exec"), vars(module))
    return getattr(module, name)


@functools.cache
def _jit(function: Callable[..., None]) -> Any:
    import triton

    return triton.jit(function)


def run(launch: Launch, *tensors: torch.Tensor) -> None:
    """Launch on tensors: on the current CUDA stream, or in the interpreter."""
    if interpreting():
        with _interpreter:
            kernel = _jit(launch.function)[(launch.programs,)]
            kernel(*tensors, *launch.scalars, *launch.constants)
        gc.collect(0)  # the interpreter leaves a cycle that holds every argument's memory
    else:
        stream = torch.cuda.current_stream().cuda_stream
        bind(launch, torch.cuda.current_device())(stream, *(t.data_ptr() for t in tensors))


def scalar_type(value: int | float) -> str:
    return "fp32" if isinstance(hint(value), float) else "i32" if abs(value) < 2**31 else "i64"


def _variant(launch: Launch, aligned: tuple[bool, ...]) -> tuple[Any, ...]:
    """All that decides the machine code. Sizes do not, so that one binary serves many shapes."""
    kinds = ["*" + _POINTEES[dtype] for dtype in launch.dtypes]
    kinds += map(scalar_type, launch.scalars)
    return launch.function, tuple(kinds), launch.constants, launch.warps, aligned


def _compile(variant: tuple[Any, ...], architecture: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function, kinds, constants, warps, aligned = variant
    kernel = _jit(function)
    source = ASTSource(
        kernel,
        dict(zip(kernel.arg_names, kinds + ("constexpr",) * len(constants))),
        dict(zip(kernel.arg_names[len(kinds) :], constants)),
        {(slot,): [["tt.divisibility", 16]] for slot, known in enumerate(aligned) if known},
    )
    target = GPUTarget("cuda", architecture, 32)
    return triton.compile(source, target=target, options={"num_warps": warps})


def compile_for(launch: Launch, architecture: int) -> Any:
    """Compile for, say, 90. This needs no GPU."""
    return _compile(_variant(launch, (True,) * len(launch.dtypes)), architecture)


_loaded: dict[tuple[tuple[Any, ...], int], Any] = {}


def _build(variant: tuple[Any, ...], architecture: int, launcher: Callable[..., Any]) -> Any:
    compiled = _compile(variant, architecture)
    launcher(compiled.src, compiled.metadata)  # only to leave the C compiler's work in the cache
    return compiled


def _load(variants: Iterable[tuple[Any, ...]], device: int) -> None:
    """Build side by side, which is mostly outside the GIL, and then load one at a time."""
    import triton

    with loading, torch.cuda.device(device):
        missing = [each for each in dict.fromkeys(variants) if (each, device) not in _loaded]
        if not missing:
            return
        major, minor = torch.cuda.get_device_capability(device)
        launcher = triton.runtime.driver.active.launcher_cls
        build = functools.partial(_build, architecture=10 * major + minor, launcher=launcher)
        # Triton sets itself up on first use, without a lock.
        built = [] if _loaded else [build(missing[0])]
        with ThreadPoolExecutor(8) as pool:
            built += pool.map(build, missing[len(built) :])
        for variant, compiled in zip(missing, built):
            compiled.run  # noqa: B018  # reading it loads the launcher and the binary
            _loaded[variant, device] = compiled


def preload(launches: Iterable[Launch], device: int) -> None:
    _load((_variant(each, (True,) * len(each.dtypes)) for each in launches), device)


def bind(launch: Launch, device: int) -> Callable[..., None]:
    """Return `call(stream, *pointers)`. `device` must be current when it is called."""
    return functools.partial(bind_open(launch, device), sizes(launch))


def sizes(launch: Launch) -> tuple[int, tuple[Any, ...]]:
    return launch.programs, launch.scalars + launch.constants


def bind_open(launch: Launch, device: int) -> Callable[..., None]:
    """Return `call(sizes, stream, *pointers)`, for a launch whose `sizes` are symbolic."""

    def handles(aligned: tuple[bool, ...]) -> tuple[Any, Any, Any]:
        variant = _variant(launch, aligned)
        if (variant, device) not in _loaded:
            _load([variant], device)
        compiled = _loaded[variant, device]
        return compiled.run, compiled.function, compiled.packed_metadata

    usual = handles((True,) * len(launch.dtypes))
    unusual = functools.cache(handles)

    def call(sizes: tuple[int, Any], stream: int, *pointers: int) -> None:
        programs, tail = sizes
        if functools.reduce(operator.or_, pointers) & 15:
            start, function, metadata = unusual(tuple(p % 16 == 0 for p in pointers))
        else:
            start, function, metadata = usual
        start(programs, 1, 1, stream, function, metadata, None, None, None, *pointers, *tail)

    return call
