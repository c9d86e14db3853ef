"""A cap and a manager that decide as those of `optimize` do, but move no weight."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from ..capture.like_layers import Copier, Likes, Unlike
from ..capture.sizes import Given
from ..errors import BudgetError
from ..host.residence import Residence
from ..plan.machine import Machine
from .call import Call, EndOfRehearsal
from .cap import Cap
from .graph import Graph
from .manager import Manager
from .options import Options
from .planned import Site
from .runner import Runner
from .tracer import Tracer, backend
from .variants import Variants

_AMPLE_HOST_BYTES = 1 << 40


def _nothing(saved: Any) -> Any:
    return None


class _Unmoved(Residence):
    def _place(self, weight: torch.Tensor, on_host: bool) -> bool:
        self.weights[weight].on_host = on_host
        return True


class DryCap(Cap):
    host_is_known = True  # not for a card in another machine

    def __init__(
        self, model: nn.Module, nbytes: int, device: torch.device, trains: bool, state_share: float
    ) -> None:
        """The optimizer will make `state_share` bytes of state for each that it trains."""
        super().__init__(model, nbytes, device)
        self.residence, self.state_share = _Unmoved(), state_share
        self.residence.trains = trains
        self.settle()
        self._count_state(at_least_as_assumed=True)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        yield

    def _check_host(self, leaving: Sequence[torch.Tensor]) -> None:
        """The report says what the host needs."""

    def _serve_streaming(self) -> None:
        """The process stays as it is."""

    def host_room(self) -> int:
        return super().host_room() if self.host_is_known else _AMPLE_HOST_BYTES

    def _keep_blocks_whole(self) -> None:
        """The allocator keeps its settings."""

    def _outline(self, weights: Sequence[torch.Tensor]) -> Hashable:
        return self.streams, self.residence.resized

    def stepped(self) -> None:
        """Plans are made before the first step shows that the state is smaller than was assumed."""
        self._count_state(at_least_as_assumed=False)

    def _count_state(self, at_least_as_assumed: bool) -> None:
        known = self.residence
        for weight, entry in known.weights.items():
            assumed = known.state_bytes(weight)
            found = int(self.state_share * known.gradient_bytes(weight))
            entry.state_bytes = max(found, assumed * at_least_as_assumed)
            known.resized += entry.state_bytes != assumed
        self.settle()


class DryManager(Manager):
    runs_plans = True  # not those for a card in another machine

    def __init__(
        self, options: Options, may_run: bool, cap: DryCap | None, accumulates: bool
    ) -> None:
        """If it `accumulates`, its plans are for a call that finds gradients from earlier ones."""
        super().__init__(options, may_run, cap)
        self.accumulates = accumulates
        self._copier: Copier | None = None

    def copy_layers(self, likes: Likes) -> None:
        """Do not trace these. A call then raises `Unlike` if they must be traced after all."""
        self._copier = copier = Copier(likes)

        def expanding(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            whole, weights = copier.expanded(module, examples)
            run = backend(whole, [*examples, *weights])
            return lambda *inputs: run(*inputs, *weights)

        self.tracer = Tracer(expanding)

    def trace_all_layers(self) -> None:
        if self._copier is not None:
            self._copier.undo()
            self._copier, self.tracer = None, Tracer()

    def price_as(self, device: torch.device, machine: Machine) -> None:
        self._machines[device] = machine

    def start_over(self) -> None:
        """The next call is planned for its own sizes, even if an earlier one's graph serves it."""
        self._forget_plans()

    def begin(self, module: nn.Module | None, arguments: Any) -> Call:
        call = super().begin(module, arguments)
        call.capped |= self.accumulates
        return call

    def make(self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call.may_run = self._copier is None  # the model is a copy, but must have all its layers
        try:
            return super().make(call, function, args, kwargs)
        except EndOfRehearsal:
            if self._copier is not None and not call.sites:
                raise Unlike from None
            raise

    def outgrow(self, error: BudgetError) -> None:
        """Have the weights stream. If they do already, raise a CapError."""
        assert self.cap is not None
        self._outgrow(self.cap, error)

    def _run_planned(self, site: Site, given: Given, call: Call) -> Any:
        if self.runs_plans or call.faking:
            return super()._run_planned(site, given, call)
        with torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing):  # no backward follows
            return site.runner.graph.eagerly(given)

    def _runner(self, graph: Graph, given: Given, call: Call) -> Runner | str:
        self.variants.setdefault(graph, Variants(graph)).can_be_open = False
        return super()._runner(graph, given, call)
