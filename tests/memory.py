"""Peak tensor memory of a call, as the allocator sees it."""

import contextlib
import gc
import weakref

import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile


def peak_bytes(function, device):
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        # Allocations only. A gloo thread that ends its operator's event after the profiler has
        # stopped writes to freed memory.
        torch.autograd._enable_record_function(False)
        try:
            function()
        finally:
            torch.autograd._enable_record_function(True)
    events, pending = [], list(recorded.profiler.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == _EventType.Allocation:
            events.append(
                (event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size)
            )
    live, held, peak = {}, 0, 0
    for _, address, size in sorted(events):
        held -= live.get(address, 0)
        live[address] = max(size, 0)
        held += live[address]
        peak = max(peak, held)
    return peak


def step_bytes(model, *inputs):
    """Of a forward and, in grad mode, a backward, after one to warm up."""

    def step():
        output = model(*inputs)
        if output.requires_grad:
            output.float().square().mean().backward()

    step()
    model.zero_grad()
    peak = peak_bytes(step, inputs[0].device)
    model.zero_grad()
    return peak


def weights_freed_at_once(tensors):
    """A context by whose end their memory must be gone, without the cycle collector's help."""
    return _gone([weakref.ref(each.untyped_storage()) for each in tensors])


@contextlib.contextmanager
def _gone(storages):
    gc.collect()  # tracing leaves cycles behind
    gc.disable()
    try:
        yield
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
