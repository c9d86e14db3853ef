"""`ExternalOp`: a module as another framework's operator, on that framework's arrays."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import module_state, streams
from . import history, probe
from .addresses import check_writable, is_read_only, overlap, span_bytes
from .foreign import borrow, foreign_stream
from .history import Call, Setting
from .probe import Signature, Writes, as_outputs, signature_of
from .transfer import copy_

Arrays = Any  # a list or tuple of arrays; one array stands for a list of one
_Named = dict[str, torch.Tensor]  # keyed as errors name them: "inputs[0]"

_MOST_PROBES = 256  # for a module that keeps changing, copying its arguments is quicker
_META = torch.device("meta")
_CPU = torch.device("cpu")


class ExternalOp:
    """Runs `module` on arrays that another framework owns: anything that `borrow` takes.

    `params` follow the order of `param_names`, or are a mapping by those names; None uses the
    module's own. With a `stream`, work is queued on it. Without one, results are ready on return.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ExternalOp wraps an nn.Module, not {type(module).__name__}.")
        self.module = module
        self._calls: collections.deque[Call] = collections.deque(maxlen=history.REMEMBERED_CALLS)
        self._snapshot: _Named = {}  # of the buffers, for the calls since they last changed
        self._probed: dict[tuple[Any, ...], Writes] = {}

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
            return probe.output_shapes(self.module, signature, _META)
        try:
            return probe.output_shapes(self.module, signature, own[0].device if own else _CPU)
        except RuntimeError as error:
            raise ValueError(
                f"The module does not take inputs of shapes {list(input_shapes)} and dtypes "
                f"{list(dtypes)}: {error}"
            ) from error

    def forward(self, inputs: Arrays, params: Arrays, outputs: Arrays, stream: Any = None) -> Call:
        """Fill `outputs`. Buffers, such as running statistics, are the module's and are updated.

        Returns a token by which `backward` can name this call.
        """
        with _on_stream(stream, inputs, self._uses_own(params)) as device, torch.no_grad():
            xs, weights, addresses = self._borrow_arguments(inputs, params, device)
            targets = _borrow_all("outputs", outputs)
            _check_targets(targets, xs | weights)

            values, setting = history.fingerprints([*xs.values()]), Setting.of(self.module, device)
            signature = signature_of(xs.values())
            call = Call(self.module, signature, values, addresses, setting, self._snapshot)
            writes = self._writes(signature, setting)
            own = dict(self.module.named_buffers())
            changing = own if writes.buffers else {}
            # Work on copies, so that a refused call leaves the buffers as they were.
            buffers = {name: x.to(device, copy=name in changing) for name, x in own.items()}
            _reseed_cudnn_dropout(self.module, device)
            results, call.drawn = self._run(xs, weights, buffers, writes)
            for _, target, result in _paired("outputs", outputs, targets, results):
                copy_(target, result, non_blocking=target.is_cuda and result.is_cuda)
            if changing:
                self._snapshot |= {name: buffer.clone() for name, buffer in changing.items()}
                self._snapshot = {}
            for name, buffer in changing.items():
                if buffer.shape == buffers[name].shape:
                    buffer.copy_(buffers[name])
                else:
                    buffer.data = buffers[name].to(buffer.device, copy=True)
            self._calls.append(call)
            return call

    def backward(
        self,
        inputs: Arrays,
        params: Arrays,
        grad_outputs: Arrays,
        grad_inputs: Arrays,
        grad_params: Arrays,
        stream: Any = None,
        *,
        call: Call | None = None,
    ) -> None:
        """Overwrite `grad_inputs` and `grad_params`. None, for one array or all, skips it.

        The forward pass is recomputed, with the random numbers, modes and buffers that it had.
        It is the one that returned `call`, or else is found by the values of `inputs`.
        """
        with (
            _on_stream(stream, inputs, self._uses_own(params)) as device,
            torch.inference_mode(False),
        ):
            xs, weights, addresses = self._borrow_arguments(inputs, params, device)
            upstream = _borrow_all("grad_outputs", grad_outputs)
            targets: _Named = {}
            leaves = []
            for kind, arrays, sources in (
                ("grad_inputs", grad_inputs, xs),
                ("grad_params", self._in_order("grad_params", grad_params), weights),
            ):
                if arrays is not None:
                    wanted = _borrow_all(kind, arrays)
                    for name, target, source in _paired(kind, arrays, wanted, [*sources.values()]):
                        if not (source.is_floating_point() or source.is_complex()):
                            raise TypeError(f"{name} must be None: {source.dtype} has no gradient.")
                        targets[name] = target
                        leaves.append(source.requires_grad_())
            _check_targets(targets, xs | weights | upstream)

            now = Setting.of(self.module, device)
            if call is None:
                call = history.find(self._calls, [*xs.values()], addresses, now)
            elif not isinstance(call, Call) or call.module is not self.module:
                raise TypeError("call must be what this operator's forward returned.")
            elif call.signature != signature_of(xs.values()):
                raise ValueError("call is from a forward on inputs of other shapes or dtypes.")
            with torch.enable_grad():
                results = self._recompute(xs, weights, device, call, now)
            roots, seeds = [], []
            for _, seed, result in _paired("grad_outputs", grad_outputs, upstream, results):
                if result.requires_grad:
                    roots.append(result)
                    seeds.append(seed.to(result.device, copy=True))  # backward may write to it
            grads: Sequence[torch.Tensor | None] = [None] * len(leaves)
            if roots and leaves:
                grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)

            for target, grad in zip(targets.values(), grads):
                if grad is None:
                    target.zero_()
                else:
                    copy_(target, grad.to_dense(), non_blocking=target.is_cuda and grad.is_cuda)
            if call is not None:
                call.answered = True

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
    ) -> tuple[_Named, _Named, history.Addresses]:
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
        given = [*_as_list(inputs), *_as_list(params)]
        return xs, weights, history.Addresses(given, [*(xs | weights).values()])

    def _writes(self, signature: Signature, setting: Setting) -> Writes:
        """What a call writes to: everything, for a module that cannot be probed."""
        key = signature, setting.attributes, torch.is_grad_enabled()
        if (found := self._probed.get(key)) is None:
            found = Writes([True] * (len(signature) + len(self.param_names)), True)
            if len(self._probed) < _MOST_PROBES:
                with contextlib.suppress(Exception):  # not all can be copied, or run without values
                    found = probe.writes(self.module, signature)
                self._probed[key] = found
        training = any(module.training for module in self.module.modules())
        return found._replace(buffers=found.buffers or training)

    def _run(
        self, xs: _Named, weights: _Named, buffers: _Named, writes: Writes
    ) -> tuple[list[torch.Tensor], module_state.RandomStates]:
        """The results, and the states that random numbers were drawn from. Updates `buffers`."""
        # What the caller gave is never overwritten: an in-place module gets a copy. A write that
        # the probe missed could crash on read-only memory, so that is always copied.
        arguments = [
            tensor.clone() if overwritten or is_read_only(tensor) else tensor
            for tensor, overwritten in zip((xs | weights).values(), writes.arguments)
        ]
        tensors = dict(zip(self.param_names, arguments[len(xs) :])) | buffers
        states = module_state.random_states(self.module)
        result = torch.func.functional_call(self.module, tensors, tuple(arguments[: len(xs)]))
        buffers.update({name: tensors[name] for name in buffers})  # those that it assigned
        return as_outputs(result), module_state.moved_on(states)

    def _recompute(
        self, xs: _Named, weights: _Named, device: torch.device, call: Call | None, now: Setting
    ) -> list[torch.Tensor]:
        setting, states = (call.setting, call.drawn) if call else (now, {})
        before = dict(self.module.named_buffers()) | (call.buffers if call else {})
        buffers = {name: x.to(device, copy=True) for name, x in before.items()}
        with (
            module_state.revisiting(self.module, setting.attributes, states),
            torch.autocast(device.type, setting.autocast, enabled=setting.autocast is not None),
        ):
            writes = self._writes(signature_of(xs.values()), setting)
            results, drawn = self._run(xs, weights, buffers, writes)
        read = before.keys() - setting.unread_buffers if writes.buffers else ()
        if call is None and (
            drawn or not history.same_values({n: before[n] for n in read}, buffers)
        ):
            raise ValueError(
                f"None of the last {history.REMEMBERED_CALLS} forward calls had these input "
                "values, and the gradient depends on that call's random numbers or buffers. Give "
                "backward the inputs of its forward, or pass call=, as returned by that forward."
            )
        return results


def _reseed_cudnn_dropout(module: nn.Module, device: torch.device) -> None:
    """Recurrent layers keep a random state of their own, until the generator's is set."""
    if device.type == "cuda" and any(isinstance(each, nn.RNNBase) for each in module.modules()):
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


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


def _paired(
    kind: str, arrays: Arrays, borrowed: _Named, others: list[torch.Tensor]
) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each borrowed array, with its name and the tensor in its position, which must be like it."""
    _check_count(kind, arrays, len(others))
    named = ((f"{kind}[{index}]", other) for index, other in enumerate(others))
    pairs = [(name, borrowed[name], other) for name, other in named if name in borrowed]
    for pair in pairs:
        _check_like(*pair)
    return pairs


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
