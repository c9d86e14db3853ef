"""The programs that one model has of one graph, and which of them serves a call's sizes.

Sizes that change are served by open programs, each planned at the sizes that first needed it.
Sizes that keep coming back earn a fixed one, with specialised kernels and CUDA graphs.
"""

from collections import OrderedDict
from collections.abc import Callable

from ..ir import Values
from .call import Call
from .graph import Graph, Programs
from .limit import LIMIT_REACHED, Limit
from .runner import Runner

_RECURRING = 8  # calls; each size that earns a fixed program doubles this for later ones
_WATCHED = 256  # sizes


class Variants:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.fixed: dict[Values, Runner] = {}
        self.open: dict[Values, Runner] = {}  # by their hints
        self.changed, graph.changed = graph.changed, set()
        self.can_be_open, self.limit = True, Limit()
        self._sightings: OrderedDict[Values, tuple[int, int, int]] = OrderedDict()
        self._needed, self._earned_in = _RECURRING, -1

    def runners(self) -> list[Runner]:
        return [*self.fixed.values(), *self.open.values()]

    def runner(
        self,
        values: Values,
        call: Call,
        serves: Callable[[Runner], bool],
        make: Callable[[Graph, Programs], Runner],
    ) -> Runner | str:
        """Or why there is none."""
        if values in self.fixed:
            return self.fixed[values]
        if values and self.can_be_open:
            found = self.open.get(values) or next(filter(serves, self.open.values()), None)
            if found and not (found.program.symbolic and self._recurs(values, call.number)):
                return found
        if not self.limit.allows(call.number, call.size):
            return LIMIT_REACHED
        if values and self.can_be_open and not found:
            if programs := self.graph.left_open(values, list(self.open), self.changed):
                return self.open.setdefault(values, make(self.graph, programs))
            self.can_be_open = False
        if (programs := self.graph.rewritten(values)) is None:
            return str(self.graph.obstacle)
        return self.fixed.setdefault(values, make(self.graph, programs))

    def _recurs(self, values: Values, call: int) -> bool:
        """Whether these sizes have been in enough calls, and in most of those since their first."""
        first, last, count = self._sightings.pop(values, (call, -1, 0))
        count += call != last
        if 2 * count <= call - first:
            first, count = call, 1
        self._sightings[values] = first, call, count
        if len(self._sightings) > _WATCHED:
            self._sightings.popitem(last=False)
        if self._earned_in not in (-1, call):
            self._needed, self._earned_in = 2 * self._needed, -1
        if count >= self._needed:
            self._earned_in = call
        return count >= self._needed
