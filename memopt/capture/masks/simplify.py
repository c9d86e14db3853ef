"""Give each attention the least mask that does the same, and guard the graph on what that needs."""

import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ... import compat
from ...ir import Values
from . import kernels
from .grouped_heads import grouped_operands
from .recipe import may_be_written, recipe_for
from .terms import Hides, Term, parts_of, value_of, varies, within_segments

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
THEIR_FILE = os.path.join("transformers", "masking_utils.py")
_CPU_VECTOR = 16  # floats
_SIZES_REMEMBERED = 4096


class Form(NamedTuple):
    causal: bool
    keys: tuple[fx.Node, ...]  # the terms that hide some keys from all queries
    spans: tuple[Term, ...]  # those that leave each query one run of keys


def simplify_masks(graph: fx.GraphModule) -> None:
    nodes = graph.graph.find_nodes(op="call_function", target=_ATTENTION)
    if not nodes:
        return
    for node in nodes:
        if len(node.args) == 4:
            node.args, node.kwargs = node.args[:3], {**node.kwargs, "attn_mask": node.args[3]}
    nodes = [node for node in nodes if len(node.args) == 3]
    form_of, tables_of = functools.cache(_form), functools.cache(_tables)
    for node, grouped in zip(nodes, grouped_operands(graph.graph, nodes)):
        mask: Any = node.kwargs.get("attn_mask")
        form = form_of(mask) if _is_square(mask) and not node.kwargs.get("is_causal") else None
        if form is not None and not _drop(form, node, mask) and _can_be_spanned(node, mask):
            _span(form, node, grouped, tables_of)
        elif node.kwargs.get("dropout_p", 0) == 0 and not _is_square(node.kwargs.get("attn_mask")):
            node.target, node.args = kernels.fastest_attention, (*node.args, *grouped)
    graph.recompile()


def _is_square(mask: Any) -> bool:
    return isinstance(mask, fx.Node) and all(varies(mask))


def _only_when_traced(mask: fx.Node) -> bool:
    """Eager reads such a mask's inputs on the host, and passes none if it can."""
    return THEIR_FILE in str(mask.meta.get("stack_trace")).rpartition("File ")[2]


def _drop(form: Form, node: fx.Node, mask: fx.Node) -> bool:
    """Use a form that PyTorch's own kernels take. False if the mask has no such form."""
    if form.spans or (form.causal and form.keys):
        return False
    query, key, square = map(value_of, (*node.args[:2], mask))
    if form.keys:
        if query.dim() == 4 and square.dtype == torch.bool:
            with node.graph.inserting_before(node):
                node.update_kwarg("attn_mask", _call(_all_of, form.keys, node))
    elif not form.causal or (query.shape[-2], key.shape[-2]) == square.shape[-2:]:
        drops_out = node.kwargs.get("dropout_p", 0) != 0  # which differs from kernel to kernel
        short = key.is_cpu and key.shape[-2] < _CPU_VECTOR  # then it would turn NaN into 0
        if _only_when_traced(mask) or not (drops_out or short):
            node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": form.causal}
    return True


def _can_be_spanned(node: fx.Node, mask: fx.Node) -> bool:
    """Random numbers would differ from eager's."""
    *operands, square = map(value_of, (*node.args, mask))
    if node.kwargs.get("dropout_p", 0) != 0 or square.dtype != torch.bool:
        return False
    if any(x.dim() != 4 or x.shape[0] != operands[0].shape[0] for x in operands):
        return False
    lengths = operands[0].shape[2], operands[1].shape[2]
    return (1, *square.shape)[-3:] == (1, *lengths) and operands[1].shape[1] == operands[2].shape[1]


def _span(form: Form, node: fx.Node, grouped: Sequence[fx.Node], tables_of: Any) -> None:
    mask, enable_gqa = node.kwargs["attn_mask"], bool(node.kwargs.get("enable_gqa"))
    blind = kernels.blind_queries(
        [value_of(n) for n in node.args], value_of(node).dtype, enable_gqa
    )
    if blind is not None:
        tables = tables_of(form, mask, blind is kernels.Blind.SEE_ALL)
        node.target, node.args = kernels.spanned_attention, (*node.args, *grouped, *tables)
        node.kwargs = {**node.kwargs, "causal": form.causal, "blind": blind.name}


def _tables(form: Form, mask: fx.Node, blind_see_all: bool) -> list[fx.Node]:
    """They are made beside the mask, so that the layers that use them stay alike."""
    compares = " ".join(term.compare.__name__ for term in form.spans if term.compare)
    sides = [(term.operands, term.shift) for term in form.spans]
    with mask.graph.inserting_before(mask.next):
        args = mask, form.keys, compares, sides, form.causal, blind_see_all
        both = _call(kernels.tables, args, mask)
        return [_call(operator.getitem, (both, side), mask) for side in range(2)]


def _call(function: Callable[..., Any], args: tuple[Any, ...], beside: fx.Node) -> fx.Node:
    node = beside.graph.call_function(function, args)
    with value_of(beside).fake_mode:
        node.meta = beside.meta | {"example_value": function(*fx.map_arg(args, value_of))}
    return node


def _all_of(*terms: torch.Tensor) -> torch.Tensor:
    keys = functools.reduce(operator.and_, terms)
    return keys[(None,) * (4 - keys.dim())]


def _form(mask: fx.Node) -> Form | None:
    """What the mask comes to in this call. The graph will serve no call in which that differs.

    A sliding window hides nothing up to some length, and a batch may or may not be padded.
    """
    graph, parts = mask.graph, list(parts_of(mask))
    if may_be_written(graph, {node for node, _ in parts}):
        return None
    terms = within_segments([term for _, term in parts if term])
    tests = {term: _Test(graph, term, _only_when_traced(mask)) for term in terms}
    symbols = {name: value for test in tests.values() for name, value in test.examples.items()}
    inputs = list(dict.fromkeys(node for test in tests.values() for node in test.inputs))

    def form_at(values: Values, tensors: Sequence[torch.Tensor]) -> Form | None:
        known = dict(zip(symbols, values)) | dict(zip(inputs, tensors))
        found = {term: test(known) for term, test in tests.items()}
        keys = tuple(term.node for term, hides in found.items() if hides is Hides.SOMETHING)
        if any(varies(node) != (False, True) for node in keys):
            return None
        spans = tuple(term for term, hides in found.items() if hides is Hides.ALL_BUT_A_SPAN)
        return Form(Hides.THE_FUTURE in found.values(), keys, spans)

    form = form_at(tuple(symbols.values()), list(map(compat.variants.example_input, inputs)))
    if inputs or (symbols and form is not None):
        says = "the attention mask is of the same form"
        compat.variants.guard_on(list(symbols), inputs, lambda *at: form_at(*at) == form, says)
    return form


class _Test:
    """What a term hides in a call. Where that cannot be told beforehand, it is something."""

    def __init__(self, graph: fx.Graph, term: Term, may_wait: bool) -> None:
        self.examples: dict[str, int] = {}
        self.inputs: list[fx.Node] = []
        self._hides: Callable[..., Hides] = lambda values: Hides.SOMETHING
        recipe = recipe_for(graph, term.operands)
        if recipe is None or (recipe.inputs and (term.is_square or not may_wait)):
            return
        given = list(map(compat.variants.example_input, recipe.inputs))
        device = term.node.meta["example_value"].device
        if not all(map(_can_be_read, given)) or recipe.draws_numbers(given, device):
            return

        def hides(values: Values, *inputs: torch.Tensor) -> Hides:
            readable = all(map(_can_be_read, inputs))
            return term.hides(recipe(values, inputs)) if readable else Hides.SOMETHING

        self.examples, self.inputs = recipe.examples, recipe.inputs
        self._hides = hides if self.inputs else functools.lru_cache(_SIZES_REMEMBERED)(hides)

    def __call__(self, known: dict[Any, Any]) -> Hides:
        values = tuple(known[name] for name in self.examples)
        return self._hides(values, *(known[node] for node in self.inputs))


def _can_be_read(tensor: torch.Tensor) -> bool:
    """Inside the user's own CUDA graph, later replays may have other values."""
    plain = compat.tensors.is_plain(tensor) and not tensor.is_meta
    return plain and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
