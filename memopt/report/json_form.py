"""A report as JSON, and back. Reading says what is wrong with a file that holds anything else."""

import functools
import json
import types
import typing
from dataclasses import is_dataclass
from numbers import Integral
from typing import Any, NamedTuple

from .records import Findings, Side
from .trace import CATEGORIES, Trace

FORMAT, VERSION = "memopt-report", 2
_SINCE_2 = ("job", "argument")  # fields that format 1 lacks. They come last, and have defaults
_RESIDENT = ("parameters", "buffers", "inputs", "optimizer state")


class _Setting(NamedTuple):
    """The part of `Report.setting` that is shown."""

    mode: str
    inputs: str
    device: str
    sharing: str
    autocast: str | None
    budget: Any


@functools.cache
def _fields(kind: Any, version: int) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {name: each for name, each in hints.items() if version > 1 or name not in _SINCE_2}


def render(report: Findings) -> str:
    """A report that was loaded from format 1 is saved in it."""
    version = 1 if report.job is None else VERSION
    data = {"format": FORMAT, "version": version} | _plain(report, version)
    # The budget may be any kind of number, such as NumPy's.
    return json.dumps(data, default=lambda n: int(n) if isinstance(n, Integral) else float(n))


def _plain(value: Any, version: int) -> Any:
    """`value` with its records as dicts."""
    if type(value) is tuple:
        return [_plain(each, version) for each in value]
    if not (isinstance(value, tuple) or is_dataclass(value)):
        return value
    kind: Any = type(value)
    data = {name: _plain(getattr(value, name), version) for name in _fields(kind, version)}
    if isinstance(value, Side):  # for other programs, which would have to work these out
        data |= {"predicted_bytes": value.predicted_bytes, "categories": value.categories}
        data["peak_step"] = value.trace.peak_step
    return data


def read(kind: Any, value: Any, where: str, version: int = VERSION) -> Any:
    """`value` as the annotated `kind`: a record, a tuple, a dict, an optional or a plain value."""
    if kind in (str, bool, int, float):
        exact = type(value) is kind or (kind, type(value)) == (float, int)
        _require(exact and (kind in (str, bool) or abs(value) < 2**63), where)  # nor is it NaN
        return value
    if kind is Any:
        return value
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else read(parts[0], value, where, version)
    _require(isinstance(value, list if origin is tuple else dict), where)
    if origin is tuple:
        items = enumerate(value)
        return tuple(read(parts[0], each, f"{where}[{n}]", version) for n, each in items)
    if origin is dict:
        return {key: read(parts[1], each, f"{where}.{key}") for key, each in value.items()}
    fields = _fields(kind, version)
    if missing := [name for name in fields if name not in value]:
        raise ValueError(f"{where} lacks {missing[0]!r}")
    found = (read(each, value[name], f"{where}.{name}", version) for name, each in fields.items())
    return kind(*found)


def check(report: Findings) -> None:
    """Raise ValueError unless all that the tables and the page look up is there."""
    read(_Setting, report.setting, "report.setting")
    if missing := [name for name in _RESIDENT if name not in report.resident]:
        raise ValueError(f"report.resident lacks {missing[0]!r}")
    for name, side in (("eager", report.eager), ("memopt", report.memopt)):
        _check_trace(side.trace, range(len(report.modules)), f"report.{name}.trace")


def _check_trace(trace: Trace, modules: range, where: str) -> None:
    steps, tensors = len(trace.steps), range(len(trace.tensors))
    _require(steps > 0, f"{where}.steps")
    for n, step in enumerate(trace.steps):
        known = step.module in modules and all(each in tensors for each in step.reads)
        _require(known, f"{where}.steps[{n}]")
    for n, life in enumerate(trace.tensors):
        known = life.module in modules and life.category in CATEGORIES
        _require(known and 0 <= life.start < steps >= life.stop >= 0, f"{where}.tensors[{n}]")
    try:
        trace.peak  # noqa: B018
    except OverflowError:
        raise ValueError(f"the sizes in {where} add up beyond 64 bits") from None


def _require(sound: bool, where: str) -> None:
    if not sound:
        raise ValueError(f"{where} is of the wrong type, or out of range")
