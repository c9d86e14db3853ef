"""Move a product into the first loop that reads its result, or repeat it in all that do."""

import dataclasses

from ...ir import Form, Nest, Op, Ref, Storage
from ...ir.loops import remap
from ...kernels.product_tiling import MOST_PRODUCTS
from ...ops.base.loop import product_roles
from ...ops.base.merge import merge
from ...ops.product_loops import factors_of
from .section import Change, Section, with_nest


def move_into_readers(section: Section) -> None:
    for at, place in enumerate(section.places):
        if len(place) != 1 or (product := _as_loop(section, place[0])) is None:
            continue
        choices = [_stored(section, at, product), _repeated(section, at, product)]
        best = max(filter(None, choices), key=section.gain, default=None)
        if best is not None and section.pays(best):
            section.apply(best, at)


def _as_loop(section: Section, op: Op) -> Op | None:
    """If it is a product and no more, which some loop reads."""
    if len(op.writes) != 1 or op.writes[0].window:
        return None
    readers = section.readers(op.writes[0])
    if not readers or section.places[readers[0]][0].form is not Form.LOOP:
        return None
    if len(op.nest.statements) == 1 and op.nest.products:
        return op
    loops = section.as_loops(op, factors) if (factors := factors_of(op)) else []
    return loops[0] if len(loops) == 1 else None


def _stored(section: Section, at: int, product: Op) -> Change | None:
    (result,) = product.writes
    first, *others = section.readers(result)
    reader, *rest = section.places[first]
    if reader.backward != product.backward or result in section.wanted:
        return None
    if not section.can_wait(product.reads, at, first, result.nbytes):
        return None
    merged = _merged(product, reader, result, bool(others))
    return None if merged is None else {at: [], first: [merged, *rest]}


def _repeated(section: Section, at: int, product: Op) -> Change | None:
    """Its result is then never written."""
    (result,), change = product.writes, dict[int, list[Op]]({at: []})
    readers = section.readers(result)
    if len(readers) < 2 or section.must_be_written(result):
        return None
    if not section.can_wait(product.reads, at, readers[-1], result.nbytes):
        return None
    for each in readers:
        reader, *rest = section.places[each]
        # The copies get names of their own, so that every storage still has one writer.
        merged = None if rest else _merged(product, reader, dataclasses.replace(result), False)
        if merged is None:
            return None
        change[each] = [merged]
    return change


def _merged(product: Op, reader: Op, name: Storage, stored: bool) -> Op | None:
    dims = [
        dim for dim, size in enumerate(reader.nest.shape) if size > 1
    ]  # a tile may have one sample
    (result,), statements = (
        product.writes,
        remap(reader.nest.statements, [(dim, 1) for dim in dims]),
    )
    links = {ref for each in statements for ref in each.inputs if ref.storage is result}
    if len(links) != 1 or len(reader.nest.products) >= MOST_PRODUCTS or reader.continues:
        return None

    def renamed(ref: Ref) -> Ref:
        return ref._replace(storage=name) if ref.storage is result else ref

    first = Nest(product.nest.shape, (product.nest.statements[0].with_refs(renamed),))
    shape = tuple(reader.nest.shape[dim] for dim in dims)
    second = Nest(shape, tuple(each.with_refs(renamed) for each in statements))
    nest = merge(first, first.statements[0].out, second, renamed(links.pop()))
    if nest is None or product_roles(nest) is None:
        return None
    merged = with_nest(
        reader, nest, [*[name] * stored, *reader.writes], f"{product.name}+{reader.name}"
    )
    if product.backward != reader.backward:
        return merged
    return dataclasses.replace(merged, checkpointed=product.checkpointed or reader.checkpointed)
