"""`ExternalOp`: a module as another framework's operator, on that framework's arrays."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import streams
from .foreign import borrow, foreign_stream
from .memory import check_writable, overlap, span_bytes
from .rehearsal import Signature, as_outputs, rehearse
from .transfer import copy_

Arrays = Any  # a list or tuple of arrays; one array stands for a list of one
_Named = dict[str, torch.Tensor]  # keyed as errors name them: "inputs[0]"

# Forward calls whose random state and buffers are kept for their backward.
REMEMBERED_CALLS = 64
_META = torch.device("meta")
_CPU = torch.device("cpu")


class _State(NamedTuple):
    """What a forward call started from, apart from its arguments."""

    host_rng: torch.Tensor
    device_rng: torch.Tensor | None
    buffers: _Named  # those that training may change


class ExternalOp:
    """Runs `module` on arrays that another framework owns: anything that `borrow` takes.

    `params` follow the order of `param_names`, or are a mapping by those names; None uses the
    module's own. With a `stream`, work is queued on it. Without one, results are ready on return.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ExternalOp wraps an nn.Module, not {type(module).__name__}.")
        self.module = module
        self._states: dict[tuple[Any, ...], _State] = {}
        self._overwrites = functools.lru_cache(256)(functools.partial(_overwrites, module))

    @property
    def param_names(self) -> list[str]:
        return [name for name, _ in self.module.named_parameters()]

    def output_shapes(
        self, *input_shapes: Sequence[int], dtypes: Sequence[torch.dtype] | None = None
    ) -> list[tuple[int, ...]]:
        """One shape for each output. `dtypes` are the inputs', by default the parameters'."""
        own = [*self.module.parameters(), *self.module.buffers()]
        if dtypes is None:
            floats = (x.dtype for x in own if x.is_floating_point())
            dtypes = [next(floats, torch.get_default_dtype())] * len(input_shapes)
        if len(dtypes) != len(input_shapes):
            raise ValueError(f"Got {len(input_shapes)} input shapes but {len(dtypes)} dtypes.")
        signature = tuple((tuple(shape), dtype) for shape, dtype in zip(input_shapes, dtypes))
        with contextlib.suppress(RuntimeError):  # a module that reads values needs real ones
            return rehearse(self.module, signature, _META).shapes
        try:
            return rehearse(self.module, signature, own[0].device if own else _CPU).shapes
        except RuntimeError as error:
            raise ValueError(
                f"The module does not take inputs of shapes {list(input_shapes)} and dtypes "
                f"{list(dtypes)}: {error}"
            ) from error

    def forward(self, inputs: Arrays, params: Arrays, outputs: Arrays, stream: Any = None) -> None:
        """Fill `outputs`. Buffers, such as running statistics, are the module's and are updated."""
        with _on_stream(stream, inputs, self._uses_own(params)) as device, torch.no_grad():
            xs, weights = self._borrow_arguments(inputs, params, device)
            targets = _borrow_all("outputs", outputs)
            _check_targets(targets, xs | weights)

            own = dict(self.module.named_buffers())
            changing = own if any(module.training for module in self.module.modules()) else {}
            state = _State(
                torch.get_rng_state(),
                torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
                {name: buffer.clone() for name, buffer in changing.items()},
            )
            # Work on copies, so that a refused call leaves the buffers as they were.
            buffers = {name: x.to(device, copy=name in changing) for name, x in own.items()}
            results = self._call(xs, weights, buffers)
            _check_count("outputs", outputs, len(results))
            for name, target, result in _match("outputs", targets, results):
                _check_like(name, target, result)

            for _, target, result in _match("outputs", targets, results):
                copy_(target, result, non_blocking=target.is_cuda and result.is_cuda)
            for name, buffer in changing.items():
                buffer.copy_(buffers[name])
            self._remember(_identify(xs), state)

    def backward(
        self,
        inputs: Arrays,
        params: Arrays,
        grad_outputs: Arrays,
        grad_inputs: Arrays,
        grad_params: Arrays,
        stream: Any = None,
    ) -> None:
        """Overwrite `grad_inputs` and `grad_params`. None, for one array or all, skips it.

        The forward pass is recomputed, with the random numbers and buffers that it had.
        """
        with (
            _on_stream(stream, inputs, self._uses_own(params)) as device,
            torch.inference_mode(False),
        ):
            xs, weights = self._borrow_arguments(inputs, params, device)
            upstream = _borrow_all("grad_outputs", grad_outputs)
            targets: _Named = {}
            leaves = []
            for kind, arrays, sources in (
                ("grad_inputs", grad_inputs, xs),
                ("grad_params", self._in_order("grad_params", grad_params), weights),
            ):
                if arrays is not None:
                    _check_count(kind, arrays, len(sources))
                    wanted = _borrow_all(kind, arrays)
                    for name, target, source in _match(kind, wanted, list(sources.values())):
                        _check_like(name, target, source)
                        if not (source.is_floating_point() or source.is_complex()):
                            raise TypeError(f"{name} must be None: {source.dtype} has no gradient.")
                        targets[name] = target
                        leaves.append(source.requires_grad_())
            _check_targets(targets, xs | weights | upstream)

            with torch.enable_grad():
                results = self._replay(xs, weights, device)
            _check_count("grad_outputs", grad_outputs, len(results))
            roots, seeds = [], []
            for name, seed, result in _match("grad_outputs", upstream, results):
                _check_like(name, seed, result)
                if result.requires_grad:
                    roots.append(result)
                    seeds.append(seed.to(result.device))
            grads: Sequence[torch.Tensor | None] = [None] * len(leaves)
            if roots and leaves:
                grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)

            for target, grad in zip(targets.values(), grads):
                if grad is None:
                    target.zero_()
                else:
                    copy_(target, grad.to_dense(), non_blocking=target.is_cuda and grad.is_cuda)

    def _uses_own(self, params: Arrays) -> bool:
        """Whether a call reads tensors of the module's, which were written on PyTorch's stream."""
        arrays = _as_list(self._in_order("params", params))
        own = list(self.module.buffers())
        if params is None or any(array is None for array in arrays):
            own += self.module.parameters()
        return any(tensor.is_cuda for tensor in own)

    def _in_order(self, kind: str, arrays: Arrays) -> Arrays:
        if not isinstance(arrays, Mapping):
            return arrays
        names = self.param_names
        if unknown := [name for name in arrays if name not in names]:
            raise ValueError(f"{kind} names {unknown}, but the module's parameters are {names}.")
        return [arrays.get(name) for name in names]

    def _borrow_arguments(
        self, inputs: Arrays, params: Arrays, device: torch.device
    ) -> tuple[_Named, _Named]:
        xs = {f"inputs[{index}]": borrow(x) for index, x in enumerate(_as_list(inputs))}
        own = list(self.module.named_parameters())
        params = [None] * len(own) if params is None else self._in_order("params", params)
        _check_count("params", params, len(own))
        weights = {}
        for (name, parameter), array in zip(own, _as_list(params)):
            weight = parameter.detach().to(device) if array is None else borrow(array)
            _check_like(f"params[{name!r}]", weight, parameter)
            weights[f"params[{name!r}]"] = weight
        for name, tensor in (xs | weights).items():
            if tensor.device != device:
                raise ValueError(f"{name} is on device {tensor.device}, but inputs[0] on {device}.")
        return xs, weights

    def _call(self, xs: _Named, weights: _Named, buffers: _Named) -> list[torch.Tensor]:
        signature = tuple((tuple(x.shape), x.dtype) for x in xs.values())
        modes = tuple(module.training for module in self.module.modules())
        # What the caller gave is never overwritten: an in-place module gets a copy.
        arguments = [
            tensor.clone() if overwritten else tensor
            for tensor, overwritten in zip(
                (xs | weights).values(), self._overwrites(signature, modes)
            )
        ]
        tensors = dict(zip(self.param_names, arguments[len(xs) :])) | buffers
        result = torch.func.functional_call(self.module, tensors, tuple(arguments[: len(xs)]))
        return as_outputs(result)

    def _remember(self, key: tuple[Any, ...], state: _State) -> None:
        self._states.pop(key, None)
        self._states[key] = state
        if len(self._states) > REMEMBERED_CALLS:
            del self._states[next(iter(self._states))]

    def _replay(self, xs: _Named, weights: _Named, device: torch.device) -> list[torch.Tensor]:
        # If the caller has moved its inputs since, the latest call is the best guess.
        state = self._states.get(_identify(xs)) or next(reversed(self._states.values()), None)
        buffers = dict(self.module.named_buffers()) | (state.buffers if state else {})
        buffers = {name: x.to(device, copy=True) for name, x in buffers.items()}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if state is not None:
                torch.set_rng_state(state.host_rng)
                if state.device_rng is not None and device.type == "cuda":
                    torch.cuda.set_rng_state(state.device_rng, device)
            return self._call(xs, weights, buffers)


def _overwrites(module: nn.Module, signature: Signature, modes: tuple[bool, ...]) -> list[bool]:
    """For each input, then each parameter. `modes` only keys the cache."""
    try:
        return rehearse(module, signature, _META).overwrites
    except Exception:  # not every module can be copied, or run without values
        return [True] * (len(signature) + len(list(module.parameters())))


@contextlib.contextmanager
def _on_stream(stream: Any, inputs: Arrays, after_torch: bool) -> Iterator[torch.device]:
    arrays = _as_list(inputs)
    if not arrays:
        raise ValueError("inputs is empty: an operator needs at least one array.")
    device = borrow(arrays[0]).device
    if device.type != "cuda":
        if stream is not None:
            raise ValueError("A stream was given, but the inputs are host arrays.")
        yield device
        return
    ours = torch.cuda.current_stream(device)
    theirs = ours if stream is None else foreign_stream(stream, device)
    if theirs.device != device:
        raise ValueError(f"stream is on device {theirs.device}, but inputs[0] on {device}.")
    if after_torch:
        theirs.wait_stream(ours)
    with streams.using(theirs):
        yield device
    if stream is None:
        ours.synchronize()


def _as_list(arrays: Arrays) -> list[Any]:
    if arrays is None:
        return []
    return list(arrays) if isinstance(arrays, (list, tuple)) else [arrays]


def _borrow_all(kind: str, arrays: Arrays) -> _Named:
    return {f"{kind}[{i}]": borrow(x) for i, x in enumerate(_as_list(arrays)) if x is not None}


def _match(
    kind: str, given: _Named, others: list[torch.Tensor]
) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each array that was given, with its name and the tensor in the same position."""
    named = ((f"{kind}[{index}]", other) for index, other in enumerate(others))
    return [(name, given[name], other) for name, other in named if name in given]


def _identify(xs: _Named) -> tuple[Any, ...]:
    return tuple((x.data_ptr(), x.shape) for x in xs.values())


def _check_count(kind: str, arrays: Arrays, expected: int) -> None:
    if (count := len(_as_list(arrays))) != expected:
        raise ValueError(f"{kind} has {count} arrays, but the module needs {expected}.")


def _check_like(name: str, tensor: torch.Tensor, like: torch.Tensor) -> None:
    if tensor.shape != like.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(like.shape)}.")
    if tensor.dtype != like.dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}, not {like.dtype}.")


def _check_targets(targets: _Named, sources: _Named) -> None:
    for name, target in targets.items():
        check_writable(target, name)
    # A sweep in address order, since a network has hundreds of parameters.
    reaching: _Named = {}
    for name, tensor in sorted((targets | sources).items(), key=lambda item: item[1].data_ptr()):
        start = tensor.data_ptr()
        reaching = {key: x for key, x in reaching.items() if x.data_ptr() + span_bytes(x) > start}
        for key, other in reaching.items():
            if (name in targets or key in targets) and overlap(tensor, other):
                raise ValueError(f"{key} and {name} overlap in memory. Pass separate arrays.")
        reaching[name] = tensor
