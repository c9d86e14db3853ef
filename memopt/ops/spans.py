"""Attention in which each query sees one span of the keys: its operators, and their rules.

`capture/masks` puts these in the place of a square mask. The tables are made once for all layers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..ir import Form, Op, OpKind, View, views
from ..ir import strides as layouts
from ..ir.symbolic import factor, hint, pinned
from ..kernels.attention import Attention, AttentionBackward, Spans
from .base.builder import Builder
from .base.kinds import kernel_kind, leading, on_cuda
from .base.library import describe
from .base.registry import rule
from .base.terms import term

_MIRRORED = {"le": "ge", "lt": "gt", "eq": "eq", "ge": "le", "gt": "lt"}
_TABLE_TEMPORARIES = 4  # times the tables' own size


def _span(
    compares: Sequence[str], along: list[torch.Tensor], at: list[torch.Tensor], like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each position `at`: which of those `along`, that never fall, pass all the comparisons."""
    start, end = torch.zeros_like(like), torch.full_like(like, along[0].shape[1])
    for compare, rising, values in zip(compares, along, at):
        if compare in ("ge", "gt", "eq"):
            start = start.maximum(torch.searchsorted(rising, values, right=compare == "gt"))
        if compare in ("le", "lt", "eq"):
            end = end.minimum(torch.searchsorted(rising, values, right=compare != "lt"))
    return start, end


def _or_empty(kept: torch.Tensor, *span: torch.Tensor, length: int) -> list[torch.Tensor]:
    return [span[0].where(kept, length), span[1].where(kept, 0)]


def _extent(flags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From each row's first true flag to its last."""
    steps = torch.arange(flags.shape[1], device=flags.device)
    start, end = _or_empty(flags, steps, steps + 1, length=len(steps))
    return start.amin(1, True), end.amax(1, True)


@torch.library.custom_op("memopt::span_tables", mutates_args=())
def span_tables(
    shown: torch.Tensor,
    compares: str,
    of_keys: list[torch.Tensor],
    of_queries: list[torch.Tensor],
    blind_see_all: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `Spans` of the queries and of the keys. All that it takes is (batch, length).

    A query sees a key that is `shown` if `compare(of_keys[i], of_queries[i])` holds for each of the
    names in `compares`. One that is left with no key is blind.
    """
    of_keys, of_queries = ([x.long().contiguous() for x in side] for side in (of_keys, of_queries))
    keys, queries, names = shown.shape[1], of_queries[0].shape[1], compares.split()

    start, end = _span(names, of_keys, of_queries, of_queries[0])
    first_shown, last_shown = _extent(shown)
    start, end = start.maximum(first_shown), end.minimum(last_shown)
    so_far = torch.nn.functional.pad(shown.cumsum(1), (1, 0))
    count = so_far.gather(1, end) - so_far.gather(1, start)
    sees = count > 0
    span = _or_empty(sees, start, end, length=keys)
    solid = _or_empty(sees & (count == end - start), start, end, length=keys)

    first, last = _span([_MIRRORED[name] for name in names], of_queries, of_keys, of_keys[0])
    key_span = key_solid = _or_empty(shown & (first < last), first, last, length=queries)
    if blind_see_all:
        span, solid = ([a.where(sees, 0), b.where(sees, keys)] for a, b in (span, solid))
        first_blind, last_blind = _extent(~sees)
        key_span = [key_span[0].minimum(first_blind), key_span[1].maximum(last_blind)]
    tables = (*span, *solid, sees.long()), (*key_span, *key_solid, shown.long())
    return torch.stack(tables[0], 1).int(), torch.stack(tables[1], 1).int()


@span_tables.register_fake
def _empty_tables(shown: Any, compares: str, of_keys: Any, of_queries: Any, _: bool) -> Any:
    shapes = ((x.shape[0], len(Spans._fields), x.shape[1]) for x in (of_queries[0], shown))
    return tuple(shown.new_empty(shape, dtype=torch.int32) for shape in shapes)


describe(
    "memopt::span_tables",
    OpKind(
        Form.ALLOCATES,
        recomputable=False,  # it is many small launches
        scratch=lambda op: _TABLE_TEMPORARIES * sum(view.nbytes for view in op.results if view),
    ),
)

# These two are only ever traced. `eagers` is what eager's own attention holds until its backward,
# which counts in the estimate of eager's memory, and which the rules leave out.
_TABLES = "Tensor of_queries, Tensor of_keys"
_SETTINGS = "Tensor[] eagers, float scale, bool causal"
torch.library.define(
    "memopt::attention",
    f"(Tensor query, Tensor key, Tensor value, {_TABLES}, {_SETTINGS}) -> (Tensor, Tensor)",
)
torch.library.define(
    "memopt::attention_backward",
    f"(Tensor slope, Tensor query, Tensor key, Tensor value, {_TABLES}, Tensor out,"
    f" Tensor log_sums, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)


def _heads_side_by_side(like: torch.Tensor, width: int) -> torch.Tensor:
    return like.new_empty(like.shape[0], like.shape[2], like.shape[1], width).transpose(1, 2)


@torch.library.register_fake("memopt::attention")
def _empty_results(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> Any:
    log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    return _heads_side_by_side(query, value.shape[3]), log_sums


@torch.library.register_fake("memopt::attention_backward")
def _empty_gradients(*args: Any) -> Any:
    return tuple(_heads_side_by_side(each, each.shape[3]) for each in args[1:4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    *tensors, eagers, ctx.scale, ctx.causal = inputs
    ctx.save_for_backward(*tensors, *output, *eagers)


def _differentiate(ctx: Any, slope: torch.Tensor, _: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    tensors, eagers = saved[:7], saved[7:]
    gradients = torch.ops.memopt.attention_backward(slope, *tensors, eagers, ctx.scale, ctx.causal)
    return *gradients, None, None, [None] * len(eagers), None, None


torch.library.register_autograd("memopt::attention", _differentiate, setup_context=_save)
describe("memopt::attention")
describe("memopt::attention_backward")


def _kind(body: type[Attention], strided: int, tensors: int, products: int) -> OpKind:
    """Its arguments are so many tensors, the first of them in any layout, and then the settings."""

    def build(*args: Any) -> Attention:
        query, key, value = args[:3]
        heads = hint(query.shape[1]), hint(key.shape[1])
        widths = hint(key.shape[3]), hint(value.shape[3])
        strides = tuple(stride for view in args[:strided] for stride in view.strides[:3])
        sizes = query.shape[0], heads, (query.shape[2], key.shape[2]), widths, strides
        return body(*sizes, args[tensors], args[tensors + 1], query.dtype)

    def flops(op: Op) -> int:
        """Elsewhere it is priced by the bytes that it moves, as PyTorch's attention is."""
        return 2 * products * op.args[0].numel * op.args[1].shape[2] * on_cuda(op)

    kind = kernel_kind(build, flops=flops, access=leading(tensors))
    return dataclasses.replace(kind, in_triton=lambda op: build(*op.args).in_triton)


_FORWARD = _kind(Attention, strided=3, tensors=5, products=2)
_BACKWARD = _kind(AttentionBackward, strided=4, tensors=8, products=5)


def _dense(b: Builder, view: View) -> View:
    return b.in_layout(view, layouts.dense(view.shape))


def _operand(b: Builder, view: View) -> View:
    """Heads and widths are compiled in, and rows are aligned."""
    shape = view.shape[0], pinned(view.shape[1]), view.shape[2], pinned(view.shape[3])
    view = views.restride(view, shape, view.strides)
    aligned = all(factor(n, 8) == 8 for n in (*view.strides[:3], view.offset))
    if view.strides[3] == 1 and aligned:
        return view
    return b.in_layout(view, layouts.dense(view.shape, (0, 2, 1, 3)))


def _emit(b: Builder, node: fx.Node, kind: OpKind, args: Sequence[Any]) -> list[View]:
    results = [b.new(each.shape, each.dtype, each.strides, each.device) for each in b.traced(node)]
    b.emit(kind, args, results)
    return results


@rule(torch.ops.memopt.attention.default)
def forward(b: Builder, node: fx.Node, *args: Any) -> list[View]:
    query, key, value, of_queries, of_keys, _, scale, causal = args
    operands = (_operand(b, view) for view in (query, key, value))
    tables = _dense(b, of_queries), _dense(b, of_keys)
    return _emit(b, node, _FORWARD, [*operands, *tables, scale, causal])


@rule(torch.ops.memopt.attention_backward.default)
def backward(b: Builder, node: fx.Node, slope: View, *args: Any) -> list[View]:
    query, key, value, of_queries, of_keys, out, log_sums, _, scale, causal = args
    operands = [_operand(b, view) for view in (query, key, value, slope)]
    (dots,) = b.sums([term(out) * term(operands[3])], out, [3])
    rest = (_dense(b, view) for view in (of_queries, of_keys, log_sums, views.without(dots, [3])))
    return _emit(b, node, _BACKWARD, [*operands, *rest, scale, causal])
