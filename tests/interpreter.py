"""Spare Triton's interpreter the work that has no bearing on its results: over half of it."""

import dataclasses
import functools

from triton.language.core import is_builtin
from triton.runtime import interpreter

_look_up_dtype = interpreter._get_np_dtype
_numpy_dtypes = {}


def _numpy_dtype(dtype):
    """Triton builds a table of all dtypes for each look-up."""
    if (name := dtype.scalar.name) not in _numpy_dtypes:
        _numpy_dtypes[name] = _look_up_dtype(dtype)
    return _numpy_dtypes[name]


@functools.cache
def _builtins(owner):
    return [name for name in dir(owner) if is_builtin(getattr(owner, name))]


def _patch_builtins(owner, *rest):
    """Triton searches its whole language for them, at each call of a function such as `tl.sum`."""
    for name in _builtins(owner):
        if is_builtin(member := getattr(owner, name)):
            interpreter._patch_attr(owner, name, member, *rest)


def speed_up():
    interpreter._get_np_dtype = _numpy_dtype
    interpreter._patch_builtin = _patch_builtins
    # It redoes all integer arithmetic in 64 bits, for an assertion that only `debug` would make.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
