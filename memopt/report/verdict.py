"""Whether a job fits, and what the user should do next."""

import math

from .. import host_memory
from ..errors import worded
from ..sizes import format_bytes, format_needed
from .curve import argument
from .plans import Planning
from .records import Parts, Verdict
from .request import Request
from .target import smallest_card_with

# On a card, the real plan also has what trials show of libraries' workspaces.
_UNSEEN_SHARE, _UNSEEN_BYTES = 0.02, 64 << 20


def limit_of(request: Request) -> float:
    """The bytes that the job is held to."""
    if request.memory is not None:
        return request.target.bytes_of(request.memory)
    return request.target.capacity if request.target.named or request.whole_job else math.inf


def chosen_by(request: Request, planning: Planning, ours: Parts) -> str:
    """The argument that selects the report's plan. The one that was given may be too small."""
    short = planning.forecast.shortfall is not None
    if request.memory is None:
        return argument("budget", "min" if short else request.options["budget"])
    return argument("memory", _size(_enough(request, planning, ours)) if short else request.memory)


def verdict(
    request: Request, planning: Planning, limit: int, eager: Parts, ours: Parts, host: Parts
) -> Verdict:
    obstacle = _too_large(request, planning, limit, ours) or _beyond_the_host(request, host)
    return Verdict(limit, eager.total <= limit, not obstacle, obstacle or line(request))


def line(request: Request) -> str:
    """The call that gives this plan."""
    words = ["model"]
    if request.memory is not None:
        device = "cuda" if request.target.is_card and not request.device.index else request.device
        words += [argument("memory", request.memory), argument("device", str(device))]
    usual = {"budget": None, "sharing": "packed", "inplace": True, "offload": False}
    words += [argument(k, v) for k in usual if (v := request.options[k]) != usual[k]]
    return f"memopt.optimize({', '.join(words)})"


def _too_large(request: Request, planning: Planning, limit: int, ours: Parts) -> str:
    """What would fit, unless the job does."""
    error, on_card = planning.forecast.shortfall, request.target.is_card
    if error is None and ours.total <= limit:
        return ""
    smaller = worded("memopt.max_batch_size finds", "--largest batch or --largest length finds")
    if planning.cap is None and error is not None:
        return f"The smallest plan needs {_passed('budget', error.minimum_bytes)}."
    if planning.cap is None:
        capped = worded('memory="auto"', "--memory auto")
        return (
            f"It needs {format_needed(ours.total)}. In place of a budget, {capped} moves weights "
            f"to the host, and {smaller} what fits as it is."
        )
    needed = _enough(request, planning, ours)
    card = smallest_card_with(needed) if on_card else None
    example = f", such as on one {card.name}" if card else ""
    return (
        f"It would fit with {_passed('memory', needed)}{example}. For less, shrink the batch or "
        "its length, and accumulate gradients instead."
    )


def _enough(request: Request, planning: Planning, ours: Parts) -> int:
    """For a job that does not fit its cap."""
    error = planning.forecast.shortfall
    needed = max(ours.total, error.minimum_bytes if error else 0)
    return needed + int(_UNSEEN_SHARE * needed + _UNSEEN_BYTES) * request.target.is_card


def _size(nbytes: int) -> str:
    return format_needed(nbytes).replace(" ", "")


def _passed(name: str, nbytes: int) -> str:
    return worded(argument(name, _size(nbytes)), f"--{name} {_size(nbytes)}")


def _beyond_the_host(request: Request, host: Parts) -> str:
    """A card that is only named is in another machine."""
    arriving = host.total - host.weights * (request.home.type == "cpu" and not request.on_meta)
    if request.target.named or arriving <= (available := host_memory.available()):
        return ""
    return (
        f"It would fit with {format_needed(arriving)} free in the host's memory, which has "
        f"{format_bytes(available)}. Training fewer weights, as LoRA does, needs less."
    )
