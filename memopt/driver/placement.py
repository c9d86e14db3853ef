"""What lives where under a cap, and what that costs, for `status`."""

from dataclasses import dataclass
from typing import NamedTuple

from ..ops import transfers
from ..plan.machine import Machine
from ..plan.plan import StepPlan
from ..sizes import format_bytes
from .cap import Cap


class Held(NamedTuple):
    """In bytes. Until an optimizer has stepped, its state is taken to be Adam's."""

    weights: int
    gradients: int
    optimizer_state: int
    activations: int


@dataclass(frozen=True)
class Placement:
    """The link's bytes are those of one forward, one backward and one optimizer step."""

    cap_bytes: int
    card: Held
    host: Held
    uploaded_bytes: int
    downloaded_bytes: int
    bound_by: str  # "link" or "compute", as the plan's prices have it

    def __str__(self) -> str:
        def line(held: Held) -> str:
            names = (name.replace("_", " ") for name in held._fields)
            return ", ".join(f"{name} {format_bytes(n)}" for name, n in zip(names, held))

        up, down = map(format_bytes, (self.uploaded_bytes, self.downloaded_bytes))
        return (
            f"On the card, within {format_bytes(self.cap_bytes)}: {line(self.card)}\n"
            f"On the host: {line(self.host)}\n"
            f"A step sends {up} up and {down} down, and is bound by {self.bound_by}."
        )


def placement(cap: Cap, latest: tuple[StepPlan, Machine] | None) -> Placement:
    known = cap.residence

    def held(on_host: bool, activations: int) -> Held:
        weights = [w for w, each in known.weights.items() if each.on_host is on_host]
        sizes = (lambda each: each.nbytes, known.gradient_bytes, known.state_bytes)
        first, second, third = (sum(map(size, weights)) for size in sizes)
        return Held(first, second, third, activations)

    step, machine = latest or (StepPlan((), 0, 0, 0), Machine())
    ops = [each.op for plan in step.plans for each in plan.schedule.instructions]
    fetched = sum(op.writes[0].nbytes for op in ops if op.kind is transfers.STREAMING.start)
    parked = sum(plan.schedule.parked_bytes for plan in step.plans)
    card, host = held(False, step.peak_bytes), held(True, parked)
    fetched = fetched * host.weights // max(1, sum(each.nbytes for each in known.streaming()))
    down = parked + 2 * host.gradients + host.optimizer_state  # trained weights are as large
    speed = machine.roofline().link_bytes_per_second
    computing = step.seconds - sum(plan.schedule.waiting_seconds for plan in step.plans)
    bound = "link" if (fetched + down) / speed > computing else "compute"
    return Placement(cap.nbytes, card, host, fetched + down, down, bound if latest else "compute")
