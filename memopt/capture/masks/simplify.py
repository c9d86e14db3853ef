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
from .kernels import padded_causal_attention, unmasked_attention
from .recipe import may_be_written, recipe_for
from .terms import Hides, Term, parts_of, varies

_THEIR_FILE = os.path.join("transformers", "masking_utils.py")
_CPU_VECTOR = 16  # floats
_SIZES_REMEMBERED = 4096


class Form(NamedTuple):
    causal: bool
    keys: tuple[fx.Node, ...]  # the terms that hide some keys from all queries


def simplify_masks(graph: fx.GraphModule) -> None:
    form_of = functools.cache(functools.partial(_form, graph.graph))
    attention = torch.nn.functional.scaled_dot_product_attention
    nodes = graph.graph.find_nodes(op="call_function", target=attention)
    for node in nodes:
        if len(node.args) == 4:
            node.args, node.kwargs = node.args[:3], {**node.kwargs, "attn_mask": node.args[3]}
        if len(node.args) != 3:
            continue
        mask: Any = node.kwargs.get("attn_mask")
        square = isinstance(mask, fx.Node) and all(varies(mask))
        if square and not node.kwargs.get("is_causal") and (form := form_of(mask)) is not None:
            _apply(form, node, mask)
        plain = node.kwargs.get("attn_mask") is None and node.kwargs.get("dropout_p", 0) == 0
        if plain and node.target is attention:
            node.target = unmasked_attention
    if nodes:
        graph.recompile()


def _only_when_traced(mask: fx.Node) -> bool:
    """Eager reads such a mask's inputs on the host, and passes none if it can."""
    return _THEIR_FILE in str(mask.meta.get("stack_trace")).rpartition("File ")[2]


def _apply(form: Form, node: fx.Node, mask: fx.Node) -> None:
    query, key, square = (n.meta["example_value"] for n in (*node.args[:2], mask))  # type: ignore[union-attr]
    drops_out = node.kwargs.get("dropout_p", 0) != 0  # which differs from kernel to kernel
    grouped = node.kwargs.get("enable_gqa")
    if form.causal and (query.shape[-2], key.shape[-2]) != square.shape[-2:]:
        return
    if not form.keys:
        # Without a mask, the kernel turns NaN in such a short row into 0.
        if _only_when_traced(mask) or not (
            drops_out or (key.is_cpu and key.shape[-2] < _CPU_VECTOR)
        ):
            node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": form.causal}
        return
    if query.dim() != 4 or square.dtype != torch.bool:
        return
    with node.graph.inserting_before(node):
        keys = node.graph.call_function(_all_of, form.keys)
    keys.meta = node.meta | {
        "example_value": _all_of(*(n.meta["example_value"] for n in form.keys))
    }
    if not form.causal:
        node.kwargs = {**node.kwargs, "attn_mask": keys}
    elif keys.meta["example_value"].shape[1] == 1 and not (drops_out or grouped):
        node.target, node.args = padded_causal_attention, (*node.args, keys, mask)
        node.kwargs = {"scale": node.kwargs.get("scale")}


def _all_of(*terms: torch.Tensor) -> torch.Tensor:
    keys = functools.reduce(operator.and_, terms)
    return keys[(None,) * (4 - keys.dim())]


def _form(graph: fx.Graph, mask: fx.Node) -> Form | None:
    """What the mask comes to in this call. The graph will serve no call in which that differs.

    A sliding window hides nothing up to some length, and a batch may or may not be padded.
    """
    parts = dict(parts_of(mask))
    if may_be_written(graph, set(parts)):
        return None
    tests = {term: _Test(graph, term, _only_when_traced(mask)) for term in parts.values() if term}
    symbols = {name: value for test in tests.values() for name, value in test.examples.items()}
    inputs = list(dict.fromkeys(node for test in tests.values() for node in test.inputs))

    def form_at(values: Values, tensors: Sequence[torch.Tensor]) -> Form | None:
        known = dict(zip(symbols, values)) | dict(zip(inputs, tensors))
        found = {term: test(known) for term, test in tests.items()}
        keys = tuple(term.node for term, hides in found.items() if hides is Hides.SOMETHING)
        if any(varies(node) != (False, True) for node in keys):
            return None
        return Form(Hides.THE_FUTURE in found.values(), keys)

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
