"""AOTAutograd, which traces a graph together with its backward."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses import fake_tensor

from ..errors import Unsupported, first_line
from .callers import MEMOPT
from .patching import replaced
from .tensors import leaves


class Exported(NamedTuple):
    module: fx.GraphModule
    inputs: tuple[fx.Node, ...]
    outputs: dict[int, fx.Node]
    tangents: dict[int, fx.Node]
    gradients: dict[int, fx.Node]
    updates: dict[int, tuple[fx.Node, fx.Node | None]]  # input: its new value, and that's tangent


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> torch.Tensor:
    """Where it drops nothing it returns its input, as in eager. torch 2.11 would trace a copy."""
    return torch.native_dropout(x, p, train)[0] if train and p != 0 else x


def _by_size(upsample: Any) -> Callable[..., torch.Tensor]:
    def kernel(x: torch.Tensor, size: Any, *rest: Any) -> torch.Tensor:
        from torch._decomp.decompositions import upsample_compute_output_size

        *corners, scales = rest
        size = upsample_compute_output_size(x.shape, size, scales)
        return upsample(x, size, *corners, *(scales or ()))

    return kernel


def _like_the_input(gradient: torch.Tensor, _: Any, size: Any, *rest: Any) -> torch.Tensor:
    return gradient.new_empty(size)


def _better_kernels(symbolic: bool) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Operators, each with the Python kernels that it should be traced with."""
    aten, keys = torch.ops.aten, torch._C.DispatchKey
    # Tracing would decompose upsampling into gathers, with several times the memory and time.
    decomposing = (keys.Autograd, keys.CompositeImplicitAutograd)
    smooth = ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
    for mode in ("nearest1d", "nearest2d", "nearest3d", *smooth):
        for name in (f"upsample_{mode}", f"_upsample_{mode.replace('nearest', 'nearest_exact')}"):
            for overload in ("default", "vec"):
                if op := getattr(getattr(aten, name, None), overload, None):
                    kernels = {k: f for k, f in op.py_kernels.items() if k not in decomposing}
                    if overload == "vec":  # ATen's own takes no symbolic sizes
                        kernels |= dict.fromkeys(decomposing, _by_size(op.overloadpacket.default))
                    yield op, kernels
    for name in dir(torch._C._nn) if symbolic else ():  # many have no symbolic shape function
        backward = "upsample_" in name and getattr(aten, f"{name}_backward", None)
        if backward and keys.Meta not in backward.default.py_kernels:
            yield backward.default, backward.default.py_kernels | {keys.Meta: _like_the_input}
    op = aten.dropout.default
    yield op, op.py_kernels | dict.fromkeys(decomposing, _dropout)
    # PyTorch does this for cuDNN's. As it is, it would hide its update of the statistics.
    op = aten.miopen_batch_norm.default
    yield op, op.py_kernels | {keys.Autograd: aten.native_batch_norm.default}


@contextlib.contextmanager
def _custom_functions_released() -> Iterator[None]:
    """Tracing makes a class for each call of a custom Function, which holds what it saved.

    Each keeps the one before alive, so it would take a collection for every layer to free them.
    """
    before = set(torch.autograd.Function.__subclasses__())
    try:
        yield
    finally:
        for kind in set(torch.autograd.Function.__subclasses__()) - before:
            cells = zip(kind.backward.__code__.co_freevars, kind.backward.__closure__ or ())
            for name, cell in cells if kind.__name__ == "ApplyTemplate" else ():
                # Real tensors are another thread's.
                if name == "saved_values" and any(
                    map(fake_tensor.is_fake, leaves(cell.cell_contents))
                ):
                    cell.cell_contents = None


def applies_function(node: fx.Node) -> bool:
    """Whether it calls a custom Function. Its first arguments are graphs: forward and backward."""
    return str(node.target) == "autograd_function_apply"


def has_unseen_backward(node: Any) -> bool:
    """Whether an autograd node runs Python that is neither ours nor one of Dynamo's graphs."""
    seen = type(node).__name__.startswith(("ApplyTemplate", "GeneratedBackwardFor_memopt_"))
    return isinstance(node, torch.autograd.function.BackwardCFunction) and not seen


def differentiate_custom_backwards(graph: fx.GraphModule) -> None:
    """Dynamo puts a custom Function's backward under `no_grad`, which loses second derivatives."""
    for module in (each for each in graph.modules() if isinstance(each, fx.GraphModule)):
        calls = (n for n in module.graph.nodes if applies_function(n))
        for name in {call.args[1].target for call in calls}:
            backward = getattr(module, name)
            switches = [n for n in backward.graph.nodes if n.target is torch._C._set_grad_enabled]
            if switches and switches[0].args == (False,) and switches[-1].args == (True,):
                backward.graph.erase_node(switches[0])
                backward.graph.erase_node(switches[-1])
                backward.recompile()


def export_joint(function: Callable[..., Any], examples: Sequence[Any], symbolic: bool) -> Exported:
    from torch._dynamo.convert_frame import compile_lock
    from torch._functorch import config
    from torch._functorch._aot_autograd import descriptors as kinds
    from torch._functorch.aot_autograd import aot_export_joint_with_descriptors

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return function(*inputs)

    # Left alone, backward would be traced under the forward's autocast.
    with (
        compile_lock,
        config.patch(backward_pass_autocast="off"),
        _custom_functions_released(),
        contextlib.ExitStack() as stack,
    ):
        for op, kernels in _better_kernels(symbolic):
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(replaced(op, "py_kernels", kernels))
            op._dispatch_cache.clear()
        try:
            joint = aot_export_joint_with_descriptors(
                stack, Wrapper(), tuple(examples), keep_inference_input_mutations=True
            )
        except (RuntimeError, AssertionError) as error:
            culprit = traceback.extract_tb(error.__traceback__)[-1].filename
            if isinstance(error, torch.OutOfMemoryError) or culprit.startswith(MEMOPT):
                raise
            raise Unsupported(f"PyTorch cannot trace its backward: {first_line(error)}") from error
    if any(info.mutates_metadata for info in joint._aot_state.fw_metadata.input_info):
        raise Unsupported("the graph changes an input's shape or strides in place")
    if joint._aot_state.fw_metadata.grad_enabled_mutation is not None:
        raise Unsupported("the graph leaves grad mode changed")

    module = joint.graph_module
    inputs: list[fx.Node] = []
    tangents, update_tangents = {}, {}
    for node in module.graph.find_nodes(op="placeholder"):
        desc = node.meta["desc"]
        if isinstance(desc, kinds.PlainAOTInput) and desc.idx == len(inputs):
            inputs.append(node)
        elif not isinstance(desc, kinds.TangentAOTInput):
            raise Unsupported("the graph writes to inputs that overlap, or has side effects")
        elif isinstance(desc.output, kinds.PlainAOTOutput):
            tangents[desc.output.idx] = node
        elif isinstance(desc.output, kinds.InputMutationAOTOutput):
            update_tangents[desc.output.mutated_input.idx] = node  # type: ignore[attr-defined]
        else:
            raise Unsupported(
                "the graph returns views of one tensor that tracing cannot tell apart"
            )

    outputs, gradients, updates = {}, {}, {}
    end: Any = module.graph.output_node()
    for value, desc in zip(end.args[0], end.meta["desc"]):
        if isinstance(desc, kinds.PlainAOTOutput):
            outputs[desc.idx] = value
        elif isinstance(desc, kinds.GradAOTOutput) and value is not None:
            gradients[desc.grad_of.idx] = value  # type: ignore[attr-defined]
        elif isinstance(desc, kinds.InputMutationAOTOutput):
            index = desc.mutated_input.idx  # type: ignore[attr-defined]
            updates[index] = (value, update_tangents.get(index))
    return Exported(module, tuple(inputs), outputs, tangents, gradients, updates)
