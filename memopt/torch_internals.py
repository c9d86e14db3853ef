"""Every private PyTorch API that memopt uses. They are tested on torch 2.11 and 2.14."""

import collections
import contextlib
import enum
import functools
import logging
import os
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

from .errors import Unsupported, first_line

# Where the code is not the user's.
_MEMOPT = os.path.dirname(__file__) + os.sep
LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _MEMOPT, "<")

# Autograd

will_execute = torch._C._will_engine_execute_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
backward_id = torch._C._current_graph_task_id
autograd_nodes_made = torch.autograd._get_sequence_nr
without_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast = torch._C._DisableAutocast
accumulates_everywhere = torch.autograd._is_checkpoint_valid  # not `grad()`, nor `inputs=`
copy_all = torch._foreach_mul
copy_each = torch._foreach_copy_
add_to_all = torch._foreach_add_


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def note_node_hooks(function: Any) -> None:
    """Make this Function's autograd nodes remember that a hook was registered on them."""
    node_class = function._backward_cls
    for name in ("register_hook", "register_prehook"):

        def register(node: Any, hook: Any, name: str = name) -> Any:
            node.hooked = True
            return getattr(super(node_class, node), name)(hook)

        setattr(node_class, name, register)


def gradient_watcher(tensor: Any) -> Callable[[], bool]:
    """Returns a test of whether a hook or `retain_grad` wants this new tensor's gradient."""
    hooks = tensor._backward_hooks = collections.OrderedDict()  # `register_hook` adds to this
    tensor.grad_fn._register_hook_dict(tensor)
    alive, node = weakref.ref(tensor), weakref.ref(tensor.grad_fn)
    return lambda: (
        bool(hooks) or hasattr(node(), "hooked") or getattr(alive(), "retains_grad", False)
    )


def hook_first(tensor: Any, hook: Callable[..., Any]) -> None:
    """Like `register_hook`, but ahead of the hooks that the tensor has already."""
    others = dict(tensor._backward_hooks or {})
    tensor.register_hook(hook)
    for key in others:  # autograd goes by the order of insertion, and ignores `move_to_end`
        tensor._backward_hooks[key] = tensor._backward_hooks.pop(key)


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def node_number(node: Any) -> int:
    """The value that `autograd_nodes_made` had when the node was made."""
    return node._sequence_nr()


def running_autograd_node() -> int | None:
    """The sequence number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """What an autograd node keeps for backward, without unpacking anything."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError):  # a backward inside forward has freed it
                slots = getattr(node, name)
                for slot in slots if isinstance(slots, tuple) else (slots,):
                    if isinstance(slot.data, torch.Tensor):
                        yield slot.data


def leaves(value: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def saved_exponent(node: Any) -> Any:
    """Of the autograd node for a power with a number as its exponent; else None."""
    return node._saved_exponent if node.name() == "PowBackward0" else None


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that autograd does not take for a view."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is no more than its strides and its memory."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and has_storage(tensor)  # under vmap it has none
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    )


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _fx_is_tracing() -> bool:
    if not fx._symbolic_trace.is_fx_symbolic_tracing():
        return False
    from torch._dynamo.convert_frame import compile_lock

    with compile_lock:  # on 2.11 the flag is also up while another thread compiles
        return fx._symbolic_trace.is_fx_symbolic_tracing()


def reason_not_to_trace() -> str | None:
    """What in the caller's context a traced graph would bypass, if anything."""
    hooks = torch.nn.modules.module
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    if torch._C._is_tracing() or _fx_is_tracing():
        return "torch.jit or torch.fx is tracing"
    if (
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    ):
        return "a global module hook is registered"
    return None


def calling_module(frame: types.FrameType | None) -> torch.nn.Module | None:
    """The module whose `__call__` led to this frame, with only memopt and PyTorch in between."""
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def through_pre_hooks(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """The arguments that `forward` would get from `module(...)`, if there are hooks in between."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return (args, kwargs) if module._forward_pre_hooks else None


# Operators

Operator = torch._ops.OpOverload
_UNDECLARED_VIEWS = (  # their schemas do not say that the results share the argument's memory
    torch.ops.aten._unsafe_view.default,
    torch.ops.aten.unsafe_split.Tensor,
    torch.ops.aten.unsafe_split_with_sizes.default,
)
TorchDispatchMode = _python_dispatch.TorchDispatchMode


def is_view(op: Any) -> bool:
    return isinstance(op, Operator) and (op.is_view or op in _UNDECLARED_VIEWS)


def direct(function: Any) -> Any:
    """An operator without its Python wrapper; anything else as it is."""
    return function._op if isinstance(function, Operator) else function


def is_custom_operator(target: Any) -> bool:
    packet = getattr(target, "overloadpacket", target)
    is_operator = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_operator and not packet._qualified_op_name.startswith("aten::")


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def updates_statistics(op: Any, args: Sequence[Any], kwargs: Any) -> bool:
    """Whether the call writes to running statistics, which such operators' schemas do not say."""
    reads_only = any(part in op.__name__ for part in ("backward", "functional", "_no_"))
    training = argument(op, args, kwargs, "training") is not False
    return not reads_only and training and argument(op, args, kwargs, "running_mean") is not None


def argument(op: Any, args: Sequence[Any], kwargs: Any, name: str) -> Any:
    """The value of a named argument in a call, or None if the operator has none of that name."""
    for position, formal in enumerate(op._schema.arguments):
        if formal.name == name:
            return (
                args[position] if position < len(args) else kwargs.get(name, formal.default_value)
            )
    return None


def with_argument(op: Any, args: Sequence[Any], name: str, value: Any) -> list[Any]:
    """Positional arguments, with the named one replaced."""
    return [value if formal.name == name else a for formal, a in zip(op._schema.arguments, args)]


def fake_call(like: Any, op: Any, build: Callable[[], tuple[Any, Any]]) -> Any:
    """Call `op` on the fake arguments that `build` makes, in the mode of the fake tensor `like`."""
    with like.fake_mode, torch.no_grad(), without_autocast():
        args, kwargs = build()
        return op(*args, **kwargs)


def runs_on_onednn(image: torch.Tensor, weight: torch.Tensor, settings: Sequence[Any]) -> bool:
    select: Any = torch._C._select_conv_backend  # type: ignore[attr-defined]
    return select(image, weight, None, *settings).name.startswith("Mkldnn")


def cudnn_flags() -> tuple[bool, bool, bool]:
    """benchmark, deterministic and allow_tf32, as `torch.convolution` would pass them."""
    c = torch._C  # the public properties cost ten times as much, on every convolution
    deterministic = c._get_cudnn_deterministic() or c._get_deterministic_algorithms()
    tf32 = c._get_fp32_precision_getter("cuda", "conv") == "tf32"
    return c._get_cudnn_benchmark(), deterministic, tf32


def cublas_flags() -> tuple[Any, ...]:
    c = torch._C
    return (
        c._get_fp32_precision_getter("cuda", "matmul"),
        c._get_cublas_allow_bf16_reduced_precision_reduction(),
        c._get_cublas_allow_fp16_reduced_precision_reduction(),
        c._get_cublas_allow_fp16_accumulation(),
    )


# CUDA's allocator, and what must not happen while a stream is being captured

_WAIT_FOR_THE_DEVICE = (
    *("_cuda_synchronize", "_accelerator_synchronizeDevice"),
    *("_cuda_emptyCache", "_accelerator_emptyCache"),
)


def release_pool(device: int, pool: Any) -> None:
    """Undo one `allocating_from`. The last lets the allocator give the pool's memory back."""
    torch._C._cuda_releasePool(device, pool)


@contextlib.contextmanager
def allocating_from(device: int, pool: Any) -> Iterator[None]:
    """This thread allocates from a private pool, which keeps its memory until it is released."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


@contextlib.contextmanager
def device_waits_postponed() -> Iterator[None]:
    """Another thread's `synchronize` or `empty_cache` starts only once this block has ended."""
    ended, owner = threading.Event(), threading.get_ident()

    def later(function: Callable[..., Any], *args: Any) -> Any:
        if threading.get_ident() != owner:
            ended.wait()
        return function(*args)

    with contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        for name in _WAIT_FOR_THE_DEVICE:
            postponed = functools.partial(later, getattr(torch._C, name))
            stack.enter_context(_replaced(torch._C, name, postponed))
        yield


profiling = torch.autograd._profiler_enabled


def cpu_peak_bytes(function: Callable[[], Any]) -> int:
    """By the legacy profiler, which keeps to this thread and prints nothing."""
    kinds = torch._C._profiler
    flags = (False, True, False, False, False)  # of which the second is memory
    config = kinds.ProfilerConfig(kinds.ProfilerState.CPU, *flags, kinds._ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        function()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    live: collections.Counter[int] = collections.Counter()
    level = peak = 0
    for change in (event.cpu_memory_usage() for events in threads for event in events):
        if change > 0 or live[-change] > 0:  # freeing an older block earns no credit
            live[abs(change)] += 1 if change > 0 else -1
            level += change
            peak = max(peak, level)
    return peak


# Fake tensors

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
    NotImplementedError,
)


is_fake = fake_tensor.is_fake
outside_tracing = _python_dispatch._disable_current_modes


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """An operator that fails on fake tensors would log its traceback, as well as raise."""
    log = logging.getLogger(fake_tensor.__name__)
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


class _Computed(torch.autograd.Function):
    """Makes a tensor a non-leaf, which a graph may change in place, without reading it."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]


@functools.cache
def _anchor(device: torch.device) -> torch.Tensor:
    return torch.empty(1, device=device)


def _over_nothing(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A storage of no bytes would be traced as one, so this claims a size, at a dummy's address.
    address, nbytes = _anchor(device).data_ptr(), like.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    return tensor.set_(storage, int(like.storage_offset()), like.shape, like.stride())


def hollow(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain tensor with no memory behind it. It can be traced, and to read it raises."""
    tensor = _over_nothing(like, device)
    storage = tensor.untyped_storage()._cdata
    torch._C._set_storage_data_ptr_access_error_msg(storage, "memopt's example has no values")
    return tensor


def hollow_example(fake: torch.Tensor) -> torch.Tensor:
    """Inside a Dynamo backend: a plain tensor like this input, with no memory behind it.

    It can be traced. To read it is to crash.
    """
    tensor = _over_nothing(fake, fake.device)
    if isinstance(fake, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, fake.requires_grad)
    elif fake.is_leaf:
        tensor.requires_grad_(fake.requires_grad)
    else:
        with torch.enable_grad():
            tensor = _Computed.apply(torch.empty(0, requires_grad=True), [tensor])
    contexts = torch._guards.TracingContext.get().tensor_to_context
    if fake in contexts:
        contexts[tensor] = contexts[fake]  # which says that its shape is static
    return tensor


# AOTAutograd


class Exported(NamedTuple):
    module: fx.GraphModule
    inputs: tuple[fx.Node, ...]
    outputs: dict[int, fx.Node]
    tangents: dict[int, fx.Node]
    gradients: dict[int, fx.Node]
    updates: dict[int, tuple[fx.Node, fx.Node | None]]  # input: its new value, and that's tangent


@contextlib.contextmanager
def _upsampling_kept_whole() -> Iterator[None]:
    """Tracing would decompose upsampling into gathers, with several times the memory and time."""
    removed = []
    for mode in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d"):
        for packet in (f"upsample_{mode}", f"_upsample_{mode.replace('nearest', 'nearest_exact')}"):
            for overload in ("default", "vec"):
                op = getattr(getattr(torch.ops.aten, packet, None), overload, None)
                if op is not None:
                    removed.append((op, dict(op.py_kernels)))
    keys = torch._C.DispatchKey
    try:
        for op, _ in removed:
            op.py_kernels.pop(keys.Autograd, None)
            op.py_kernels.pop(keys.CompositeImplicitAutograd, None)
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in removed:
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


@contextlib.contextmanager
def _miopen_batch_norm_as_native() -> Iterator[None]:
    """PyTorch does this for cuDNN's. As it is, it would hide its update of the statistics."""
    op, key = torch.ops.aten.miopen_batch_norm.default, torch._C.DispatchKey.Autograd
    before = dict(op.py_kernels)
    op.py_kernels[key] = torch.ops.aten.native_batch_norm.default
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(before)
        op._dispatch_cache.clear()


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


def export_joint(function: Callable[..., Any], examples: Sequence[Any]) -> Exported:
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
        _upsampling_kept_whole(),
        _miopen_batch_norm_as_native(),
        _custom_functions_released(),
        contextlib.ExitStack() as stack,
    ):
        try:
            joint = aot_export_joint_with_descriptors(
                stack, Wrapper(), tuple(examples), keep_inference_input_mutations=True
            )
        except (RuntimeError, AssertionError) as error:
            culprit = traceback.extract_tb(error.__traceback__)[-1].filename
            if isinstance(error, torch.OutOfMemoryError) or culprit.startswith(_MEMOPT):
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


# Dynamo


def disable_dynamo(function: Callable[..., Any]) -> Any:
    return torch._disable_dynamo(function)


def inside_torch_compile(module: torch.nn.Module) -> torch.nn.Module | None:
    return dict(module.named_children()).get("_orig_mod")


def forget_variants(code: types.CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def traced_code() -> types.CodeType:
    """The code of the frame that Dynamo is compiling."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


class Obstacle(NamedTuple):
    """What stopped Dynamo, and the user's file and line if that was in the user's code."""

    reason: str
    where: tuple[str, int] | None = None


def _obstacle(message: str, stack: Sequence[Any] | None) -> Obstacle:
    lines = [(f.filename, f.lineno) for f in stack or () if not f.filename.startswith(LIBRARIES)]
    return Obstacle(first_line(message), lines[-1] if lines else None)


def graph_break(graph: fx.GraphModule) -> Obstacle | None:
    """Why a graph ends before its frame does."""
    reason: Any = graph.compile_subgraph_reason
    return _obstacle(reason.reason, reason.user_stack) if reason.graph_break else None


class _IgnoredLogCalls(list[Any]):
    """The user's own, and Hugging Face's `warning_once`, which would split a graph.

    Not a set: torch 2.11 sorts a set to log its settings, and functions do not sort.
    """

    def __init__(self, others: Any = ()) -> None:
        self.others = others

    def __contains__(self, function: object) -> bool:
        once = (getattr(logging.Logger, name, None) for name in ("warning_once", "info_once"))
        return function in self.others or (function is not None and function in once)


class Verdict(enum.Enum):
    TRACE = "trace the frame"
    RUN = "run it as it is, and offer the frames that it calls"
    RUN_ALL = "run it, and all that it calls, as they are"


class Judge(Protocol):
    """Decides about each frame for which Dynamo has no compiled variant."""

    def before(self, code: types.CodeType) -> Verdict: ...

    def traced(self, code: types.CodeType) -> bool:
        """Whether to keep the variant."""

    def failed(self, code: types.CodeType, obstacle: Obstacle, for_good: bool) -> None: ...

    def layer_runs(self, layer: torch.nn.Module) -> None:
        """One of torch.nn's own layers is called outside every graph."""


# Dynamo starts no graph inside torch.nn, so one break in these would leave all their layers eager.
_SEQUENTIAL = torch.nn.Sequential.forward.__code__
_CONTAINERS = {_SEQUENTIAL} | {
    getattr(torch.nn, f"Transformer{part}").forward.__code__
    for part in ("", "Encoder", "Decoder", "EncoderLayer", "DecoderLayer")
}
_CONTAINER_FILES = {code.co_filename for code in _CONTAINERS}
_LAYERS = os.path.dirname(_SEQUENTIAL.co_filename)
_tracing = threading.local()


@functools.cache
def _unrolled(length: int) -> types.CodeType:
    """`Sequential.forward` without its loop, in which Dynamo could not resume after a break."""
    names = [f"layer{index}" for index in range(length)]
    body = [f"[{', '.join(names)}] = self", *(f"input = {name}(input)" for name in names)]
    source = "\n    ".join(["def forward(self, input):", *body, "return input"])
    scope: dict[str, Any] = {}
    exec(compile(source, _SEQUENTIAL.co_filename, "exec"), scope)
    return scope["forward"].__code__


def _worth_unrolling(layers: torch.nn.Sequential) -> bool:
    """A frame holds its tensors while it resumes after a break, which only inference minds."""
    stock = (type(each) for each in layers if not isinstance(each, torch.nn.Sequential))
    return torch.is_grad_enabled() or any(k.__module__.startswith("torch.nn.") for k in stock)


class _FrameHook:
    """What Python calls in place of Dynamo's own hook.

    Dynamo keeps its variants, its count of them and its decisions to skip on the code object, which
    the user's own `torch.compile` shares. So our decisions stay with the judge, our variants do not
    count, and our settings hold only under Dynamo's lock. A compiled call pays nothing for this.
    """

    def __init__(self, stock: Any, entry: types.CodeType, judge: Callable[[], Judge]) -> None:
        self._torchdynamo_orig_backend = stock  # Dynamo follows these links to the backend
        self.entry, self.judge = entry, judge
        # The layer in between would swallow the exception that says why a frame is skipped.
        self.convert = stock._torchdynamo_orig_backend._inner_convert
        stock._torchdynamo_orig_backend = self.convert

    def __call__(self, frame: Any, *state: Any) -> Any:
        from torch._dynamo import trace_rules

        code, judge = frame.f_code, self.judge()
        resumes = code.co_name.startswith("torch_dynamo_resume_in")
        container = code in _CONTAINERS or (resumes and code.co_filename in _CONTAINER_FILES)
        if not container and trace_rules.check(code):
            if code.co_name == "forward" and code.co_filename.startswith(_LAYERS):
                layer = frame.f_locals.get("self")
                if isinstance(layer, torch.nn.Module):
                    judge.layer_runs(layer)
                    return _as_it_is(Verdict.RUN)
            return self._torchdynamo_orig_backend(frame, *state)
        if code is _SEQUENTIAL and not _worth_unrolling(frame.f_locals["self"]):
            return _as_it_is(Verdict.RUN)
        verdict = judge.before(code)
        if verdict is Verdict.TRACE and (result := self.trace(frame, container, judge)):
            return result
        if code is self.entry:  # another compiler may have marked these to be skipped
            frames = torch._C._dynamo.eval_frame
            usual = frames._FrameExecStrategy(*[frames._FrameAction.DEFAULT] * 2)
            for each in _CONTAINERS:
                frames.set_code_exec_strategy(each, usual)
        return _as_it_is(verdict)

    def trace(self, frame: Any, container: bool, judge: Judge) -> Any:
        from torch._dynamo import exc

        code, stock = frame.f_code, self._torchdynamo_orig_backend
        if code is _SEQUENTIAL:
            names = ("f_globals", "f_locals", "f_builtins", "closure", "f_lineno")
            fields = {name: getattr(frame, name) for name in names}
            frame = types.SimpleNamespace(f_code=_unrolled(len(frame.f_locals["self"])), **fields)
        try:
            with _our_settings():
                if container:
                    result = self.convert(frame, None, stock.hooks, {})
                else:
                    result = stock(frame, None, {})
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except exc.TorchDynamoException as error:
            # If it is not a limit of Dynamo's, the model fails on this input, and eager says how.
            obstacle = _obstacle(str(error), getattr(error, "real_stack", None))
            judge.failed(code, obstacle, isinstance(error, exc.Unsupported | exc.UserError))
            return None
        if result.guarded_code is None:  # it has nothing to do with tensors
            judge.failed(code, Obstacle(""), True)
            return result if code is not self.entry and not container else None
        # A variant counts towards a frame's limit only if the frame has all these among its locals.
        result.guarded_code.guard_manager.id_matched_objs["<memopt>"] = weakref.ref(_FrameHook)
        return result if judge.traced(code) else None


def _as_it_is(verdict: Verdict) -> Any:
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    inner = FrameAction.SKIP if verdict is Verdict.RUN_ALL else FrameAction.DEFAULT
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, inner), apply_to_code=False)


@contextlib.contextmanager
def _tensor_hooks_break_graphs() -> Iterator[None]:
    """A traced hook cannot be removed, and runs with the Python values that forward saw."""
    from torch._dynamo import exc, variables

    def refuse(tensor: Any, tx: Any, name: str, hook: Any) -> Any:
        exc.unimplemented(gb_type=f"Tensor.{name}", context="", explanation="", hints=[])

    with _replaced(variables.TensorVariable, "_method_register_hook", refuse):
        yield


@contextlib.contextmanager
def _transposes_returned() -> Iterator[None]:
    """torch 2.11 returns a new `weight.T`, whose hooks would miss the use of the graph's own."""
    from torch._dynamo.variables import TensorVariable

    def attribute(tensor: Any, tx: Any, name: str) -> Any:
        result = stock(tensor, tx, name)
        if name in ("T", "mT", "H", "mH", "real", "imag") and type(result) is TensorVariable:
            result.source = None
        return result

    stock: Any = vars(TensorVariable).get("var_getattr")
    with _replaced(TensorVariable, "var_getattr", attribute) if stock else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    from torch._dynamo import config, convert_frame, pgo

    with (
        convert_frame.compile_lock,
        config.patch(
            assume_static_by_default=True,
            automatic_dynamic_shapes=False,
            specialize_float=True,
            recompile_limit=1 << 16,
            accumulated_recompile_limit=1 << 16,
            skip_nnmodule_hook_guards=False,
            skip_tensor_guards_with_matching_dict_tags=False,
            nested_graph_breaks=False,
            optimize_ddp=False,  # a staged backward overlaps all-reduce already
            ignore_logging_functions=_IgnoredLogCalls(config.ignore_logging_functions),
        ),
        _tensor_hooks_break_graphs(),
        _transposes_returned(),
    ):
        # The shapes that we see must not turn another compiler's graphs dynamic.
        shapes_seen, pgo._CODE_STATE = pgo._CODE_STATE, collections.defaultdict(pgo.CodeState)
        _tracing.active = True
        try:
            with quiet_fake_tensors():  # eager reports a bad input
                yield
        finally:
            pgo._CODE_STATE, _tracing.active = shapes_seen, False


def capturing() -> bool:
    """Whether the caller is being captured, for an optimized model or by `torch.export`."""
    if torch.compiler.is_exporting():  # where Dynamo sees this call, 2.11 takes it to be true
        return True
    hook = torch._C._dynamo.eval_frame.get_eval_frame_callback()
    return getattr(_tracing, "active", False) or isinstance(hook, _FrameHook)


capturing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compile_scoped(
    function: Callable[..., Any], backend: Callable[..., Any], judge: Callable[[], Judge]
) -> Callable[..., Any]:
    """`torch.compile` with static shapes, that leaves no trace on anything else."""
    import torch._dynamo

    validates = torch.distributions.Distribution._validate_args
    context: Any = torch._dynamo.optimize(backend)
    torch.distributions.Distribution.set_default_validate_args(validates)
    if hasattr(context, "callback"):  # it has none under TORCHDYNAMO_DISABLE
        context.callback = _FrameHook(context.callback, function.__code__, judge)
    compiled = context(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return compiled(*args, **kwargs)
            except RuntimeError as error:  # raised at the door, for another thread's tracing
                at_door = len(list(traceback.walk_tb(error.__traceback__))) == 2
                if not (at_door and "using FX to symbolically" in str(error)) or _fx_is_tracing():
                    raise

    return call
