"""Work a factor out inside each product that reads it, so that it is never written."""

from ...ir import Depth, Expr, Form, Nest, Op, Ref, Statement, Storage, views
from ...ir.strides import Dims
from ...ops.base.loop import product_roles
from ...ops.base.merge import covers
from ...ops.product_loops import factors_of
from .section import Change, Section, with_nest

_MOST_STATEMENTS = 12


def take_in_factors(section: Section) -> None:
    for at, place in enumerate(section.places):
        for factor in place[0].writes if len(place) == 1 and place[0].form is Form.LOOP else ():
            if (change := _without(section, at, factor)) and section.pays(change):
                section.apply(change, at)


def _without(section: Section, at: int, factor: Storage) -> Change | None:
    (maker,), readers = section.places[at], section.readers(factor)
    if not readers or section.must_be_written(factor) or maker.continues:
        return None
    loops = [_as_loops(section, section.places[each], factor) for each in readers]
    if not all(loops):
        return None
    others = [each for each in maker.writes if each is not factor]
    recipe = maker.nest.needed_for([factor], others)
    if not _is_elementwise(recipe) or not section.program.mutated.isdisjoint(recipe.reads):
        return None
    if not section.can_wait(recipe.reads, at, readers[-1], factor.nbytes):
        return None
    change = {at: [with_nest(maker, maker.nest.needed_for(others), others)] if others else []}
    for each, (reader, *rest) in zip(readers, loops):
        if (nest := _computing(reader.nest, recipe)) is None:
            return None
        change[each] = [
            with_nest(reader, nest, reader.writes, f"{maker.name}+{reader.name}"),
            *rest,
        ]
    return change


def _as_loops(section: Section, place: list[Op], factor: Storage) -> list[Op]:
    """Empty unless that is a product."""
    if place[0].nest.products:
        return place
    factors = factors_of(place[0])
    if factors is not None and factors.right.storage is factor and place[0].backward:
        factors = factors.transposed()
    return section.as_loops(place[0], factors) if factors and factors.left.storage is factor else []


def _is_elementwise(recipe: Nest) -> bool:
    statements = recipe.statements
    if len(statements) > _MOST_STATEMENTS or not covers(recipe.shape, statements[-1].out):
        return False
    indexed = any(ref.storage is None for each in statements for ref in each.inputs)
    return not indexed and not any(s.reduce or s.product or 0 in s.out.strides for s in statements)


def _computing(nest: Nest, recipe: Nest) -> Nest | None:
    factor = recipe.statements[-1].target
    statements = [
        _with_prologue(each, nest.shape, recipe) if factor in each.sources() else each
        for each in nest.statements
    ]
    if None in statements:
        return None
    new = Nest(nest.shape, tuple(filter(None, statements)))
    return new if product_roles(new) else None


def _with_prologue(statement: Statement, shape: tuple[int, ...], recipe: Nest) -> Statement | None:
    """None unless it reads the recipe's result as its first factor, and in no other way."""
    made, product = recipe.statements[-1].out, statement.product
    uses = [at for at, ref in enumerate(statement.inputs) if ref.storage is made.storage]
    if product is None or len(uses) != 1 or product.args[0] != Expr("load", (), uses[0]):
        return None
    (depth, deep), link = product.detail, statement.inputs[uses[0]]
    seen = link._replace(strides=(*link.strides, *deep[uses[0]])).view((*shape, *depth))
    inputs: dict[tuple[Ref, Dims], int] = {}

    def load(ref: Ref, along: Dims) -> Expr:
        return Expr("load", (), inputs.setdefault((ref, along), len(inputs)))

    values: dict[Ref, Expr] = {}
    for each in recipe.statements:
        for ref in (ref for ref in each.inputs if ref not in values):
            there = views.on_source(seen, made.view(recipe.shape), ref.view(recipe.shape))
            if there is None or link.dtype != made.dtype:
                return None
            moved = Ref(ref.storage, ref.dtype, there.strides[: len(shape)], there.offset)
            values[ref] = load(moved, there.strides[len(shape) :])
        value = _substituted(each.expr, [values[ref] for ref in each.inputs])
        values[each.out] = Expr("cast", (value,), each.out.dtype)
    if not any(all(along) for _, along in inputs):
        return None
    pairs = enumerate(zip(statement.inputs, deep))
    loads = [values[made] if at in uses else load(*pair) for at, pair in pairs]
    expr = _substituted(statement.expr, loads, Depth(depth, tuple(along for _, along in inputs)))
    return statement._replace(expr=expr, inputs=tuple(ref for ref, _ in inputs))


def _substituted(expr: Expr, loads: list[Expr], depth: Depth | None = None) -> Expr:
    if expr.op == "load":
        return loads[expr.detail]
    args = tuple(_substituted(arg, loads, depth) for arg in expr.args)
    return Expr(expr.op, args, depth if expr.op == "product" else expr.detail)
