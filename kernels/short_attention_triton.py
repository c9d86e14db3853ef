"""Triton source for attention on sequences so short that one program takes a whole head.

One side of the head stays in shared memory, while the program walks the other in tiles. Triton's
blocks are powers of two, so the side that stays is cut into *parts*: 197 keys are 128 + 64 + 16.
Scores are in base 2.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .tiling import ceil_div

TILE, WARPS = 64, 4
UNIT = 8  # strides are passed in so many elements, which proves them aligned
_LEAST_PART = 16
# Tuned on an H200 at 197 positions. Forward then fits three programs on a multiprocessor.
_LARGEST_PART, _FORWARD_STAGES, _BACKWARD_STAGES = 128, 1, 2

FORWARD = ("query", "key", "value", "out")
BACKWARD = ("query", "key", "value", "out", "slope", "of_query", "of_key", "of_value")


class Scheme(NamedTuple):
    """All that decides the source."""

    queries: int
    keys: int
    width: int
    wide: bool  # whether offsets within a head need 64 bits


class _Part(NamedTuple):
    start: int
    size: int
    overhangs: bool


def padded(length: int) -> int:
    return length + -length % _LEAST_PART


def _parts(length: int) -> list[_Part]:
    parts, start = [], 0
    while left := padded(length) - start:
        size = min(_LARGEST_PART, 1 << left.bit_length() - 1)
        parts.append(_Part(start, size, start + size > length))
        start += size
    return parts


class _Writer:
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def kernel(self, tensors: Sequence[str], floats: Sequence[str], body: Sequence[str]) -> str:
        """`floats` have one number for each query."""
        strides = (f"{name}_{dim}" for name in tensors for dim in ("sample", "head", "row"))
        lines = [
            "program = tl.program_id(0).to(tl.int64)",
            "sample, head = program // heads, program % heads",
            f"lanes = tl.arange(0, {self.scheme.width})[None, :]",
            "factor = scale * 1.4426950408889634",
            *(f"{n} += (sample * {n}_sample + head * {n}_head) * {UNIT}" for n in tensors),
            *(f"{name} += program * {padded(self.scheme.queries)}" for name in floats),
            *body,
        ]
        parameters = ", ".join([*tensors, *floats, "heads", "scale", *strides])
        return "\n    ".join([f"def kernel({parameters}):", *lines])

    def _at(self, tensor: str, rows: str) -> str:
        far = f"{rows}.to(tl.int64)" if self.scheme.wide else rows
        return f"{tensor} + ({far}[:, None] * {tensor}_row * {UNIT} + lanes)"

    def load(self, tensor: str) -> str:
        return f"tl.load({self._at(tensor, 'rows')}, real[:, None], 0.0)"

    def store(self, tensor: str, value: str) -> str:
        rounded = f"({value}).to({tensor}.dtype.element_ty)"
        return f"tl.store({self._at(tensor, 'rows')}, {rounded}, real[:, None])"

    def staying(self, length: int, parts: Sequence[_Part], **tensors: str) -> Iterator[str]:
        for n, (start, size, overhangs) in enumerate(parts):
            yield f"cols{n} = {start} + tl.arange(0, {size})"
            mask = f", cols{n}[:, None] < {length}, 0.0" * overhangs
            for name, tensor in tensors.items():
                yield f"{name}{n} = tl.load({self._at(tensor, f'cols{n}')}{mask})"

    def walking(self, length: int, stages: int, body: Sequence[str]) -> Iterator[str]:
        yield f"for tile in tl.range({ceil_div(length, TILE)}, num_stages={stages}):"
        rows = f"rows = tile * {TILE} + tl.arange(0, {TILE})", f"real = rows < {length}"
        yield from ("    " + line for line in (*rows, *body))


def _added(total: str, first: str, second: str, n: int) -> str:
    """The line that adds part `n`'s product to a total."""
    return f"{total} = tl.dot({first}.to({second}.dtype), {second}{f', {total}' * bool(n)})"


@functools.cache
def forward(scheme: Scheme, keeps_sums: bool) -> str:
    """A large part's scores fill the registers, so it is finished before the next one starts."""
    w, parts = _Writer(scheme), _parts(scheme.keys)
    large = sum(part.size == _LARGEST_PART for part in parts)
    groups = [*(range(n, n + 1) for n in range(large)), range(large, len(parts))]
    # The top starts finite, as -inf - -inf is NaN.
    body = [f"q = {w.load('query')}", f"top = tl.full(({TILE},), -3e38, tl.float32)"]
    for group in filter(None, groups):
        body.append("before = top")
        for n in group:
            body.append(f"s{n} = tl.dot(q, tl.trans(k{n}))")
            if parts[n].overhangs:
                body.append(f"s{n} = tl.where(cols{n}[None, :] < {scheme.keys}, s{n}, -1e999)")
        body += [f"top = tl.maximum(top, tl.max(s{n}, 1) * factor)" for n in group]
        if group.start:
            body += ["shrink = tl.exp2(before - top)", "total *= shrink", "o *= shrink[:, None]"]
        for n in group:
            body.append(f"p = tl.exp2(s{n} * factor - top[:, None])")
            body += [f"total {'+=' if n else '='} tl.sum(p, 1)", _added("o", "p", f"v{n}", n)]
    body.append("total = tl.where(total == 0, 1.0, total)")
    body.append(w.store("out", "o * (1.0 / total)[:, None]"))
    body += ["tl.store(log_sums + rows, top + tl.log2(total), real)"] * keeps_sums
    staying = w.staying(scheme.keys, parts, k="key", v="value")
    walking = w.walking(scheme.queries, _FORWARD_STAGES, body)
    return w.kernel(FORWARD, ["log_sums"] * keeps_sums, [*staying, *walking])


@functools.cache
def backward(scheme: Scheme) -> str:
    """It walks the queries and then the keys, so nothing is summed between programs."""
    w = _Writer(scheme)
    body = [*_query_gradient(w), "tl.debug_barrier()", *_key_gradients(w)]
    return w.kernel(BACKWARD, ["log_sums", "dots"], body)


def _query_gradient(w: _Writer) -> Iterator[str]:
    """This also leaves each query's dot product of result and gradient in `dots`."""
    queries, keys, *_ = w.scheme
    parts = _parts(keys)
    body = [
        f"q, g, o = {w.load('query')}, {w.load('slope')}, {w.load('out')}",
        "log_sum = tl.load(log_sums + rows, real, 0.0)[:, None]",
        "shift = tl.sum(o.to(tl.float32) * g.to(tl.float32), 1)",
        "tl.store(dots + rows, shift, real)",
    ]
    for n, part in enumerate(parts):
        body.append(f"p = tl.exp2(tl.dot(q, tl.trans(k{n})) * factor - log_sum)")
        body += [f"p = tl.where(cols{n}[None, :] < {keys}, p, 0.0)"] * part.overhangs
        body += [f"p *= tl.dot(g, tl.trans(v{n})) - shift[:, None]", _added("dq", "p", f"k{n}", n)]
    yield from w.staying(keys, parts, k="key", v="value")
    yield from w.walking(queries, _BACKWARD_STAGES, [*body, w.store("of_query", "dq * scale")])


def _key_gradients(w: _Writer) -> Iterator[str]:
    """Scores are transposed here."""
    queries, keys, *_ = w.scheme
    parts = _parts(queries)
    body = [f"k, v = {w.load('key')}, {w.load('value')}"]
    for n, part in enumerate(parts):
        log_sum, shift = (
            f"tl.load({name} + cols{n}{f', cols{n} < {queries}, {other}' * part.overhangs})"
            for name, other in (("log_sums", 3e38), ("dots", 0.0))
        )
        body += [
            f"p = tl.exp2(tl.dot(k, tl.trans(q{n})) * factor - {log_sum}[None, :])",
            _added("dv", "p", f"g{n}", n),
            f"p *= tl.dot(v, tl.trans(g{n})) - {shift}[None, :]",
            _added("dk", "p", f"q{n}", n),
        ]
    body += [w.store("of_key", "dk * scale"), w.store("of_value", "dv")]
    yield from w.staying(queries, parts, q="query", g="slope")
    yield from w.walking(keys, _BACKWARD_STAGES, body)
