"""Gradients that no plan gives, such as differentiable ones, from running forward again eagerly."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import compat
from ..ir import SNAPSHOT_BYTES, Program, Values

_BACKENDS = {
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
}


class Recording(NamedTuple):
    inputs: list[torch.Tensor]
    values: Values
    versions: list[int]
    random_state: tuple[torch.Tensor, torch.Tensor | None] | None
    attention: list[SDPBackend]  # those allowed; only the math one has a second derivative


class Rerun:
    def __init__(
        self, forward: Callable[..., Any], program: Program, autocast: Mapping[str, torch.dtype]
    ) -> None:
        self.forward, self.program, self.autocast = forward, program, autocast
        self.device = program.device
        self.random = any(op.kind.effect for op in program.ops[: program.boundary])
        positions = {view.storage: index for index, view in enumerate(program.inputs)}
        mutated = program.mutated
        # Running means feed only their own updates, so their old values need not be kept.
        useful = {view.storage for view in program.outputs}
        for op in reversed(program.ops):
            for sources, targets in reversed(list(op.flows())):
                if op.backward or useful.intersection(targets):
                    useful.update(sources)
        self.inert = {positions[s] for s in mutated - useful}
        self.copied = {positions[s] for s in mutated & useful if s.nbytes <= SNAPSHOT_BYTES}

    def record(self, inputs: Sequence[torch.Tensor], values: Values) -> Recording:
        kept = list(inputs)
        for index in self.copied:
            kept[index] = kept[index].detach().clone()
        state = None
        if self.random:
            cuda = self.device.type == "cuda"
            state = torch.get_rng_state(), torch.cuda.get_rng_state(self.device) if cuda else None
        attention = [backend for backend, enabled in _BACKENDS.items() if enabled()]
        return Recording(kept, values, compat.tensors.versions(kept), state, attention)

    def _forward(self, recording: Recording) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        inputs = []
        for index, (tensor, version) in enumerate(zip(recording.inputs, recording.versions)):
            if index in self.inert or index in self.copied:
                inputs.append(tensor.clone())
            elif compat.tensors.version(tensor) == version:
                inputs.append(tensor.view_as(tensor))  # keeps the caller's hooks from firing twice
            else:
                raise RuntimeError(
                    "create_graph=True reruns the forward of an optimized model, but an input of "
                    f"shape {list(tensor.shape)} has since been modified by an inplace operation."
                )
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self.device] * (self.device.type == "cuda")))
            if recording.random_state is not None:
                torch.set_rng_state(recording.random_state[0])
                if recording.random_state[1] is not None:
                    torch.cuda.set_rng_state(recording.random_state[1], self.device)
            for kind in {"cpu", self.device.type}:
                stack.enter_context(
                    torch.autocast(kind, self.autocast.get(kind), kind in self.autocast)
                )
            stack.enter_context(sdpa_kernel(recording.attention))
            return inputs, self.forward(inputs, recording.values)

    def gradients(
        self, recording: Recording, tangents: Mapping[int, torch.Tensor]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            inputs, outputs = self._forward(recording)
        found: dict[int, torch.Tensor | None] = {}
        wanted: dict[int, torch.Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for number, (is_input, position) in enumerate(self.program.receivers):
                if is_input:
                    wanted[number] = inputs[position]
                elif position not in tangents:
                    hooks.enter_context(_stop_at(outputs[position], found, number))
            roots, seeds = [outputs[index] for index in tangents], list(tangents.values())
            results = torch.autograd.grad(
                roots, list(wanted.values()), seeds, create_graph=differentiable, allow_unused=True
            )
        found.update(zip(wanted, results))
        return ((number, gradient) for number, gradient in found.items() if gradient is not None)


def _stop_at(feature: Any, found: dict[int, torch.Tensor | None], number: int) -> Any:
    """Take a returned feature's gradient, and send nothing on: autograd will hand it back."""
    slot = feature.output_nr

    def intercept(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        found[number] = gradients[slot]
        return (*gradients[:slot], None, *gradients[slot + 1 :])

    return feature.grad_fn.register_prehook(intercept)
