"""Interruptions, streams and long runs."""

import contextlib
import copy
import gc
import itertools
import sys

import pytest
import torch
from compare import Lambda, assert_planned
from driver.twins import MLP, ROWS, Tower, assert_same, batch, grads, step
from torch import nn

import memopt


def live_tensor_bytes():
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    storages = [x.untyped_storage() for x in tensors if x.layout == torch.strided and not x.is_meta]
    sizes = {}
    for storage in storages:
        with contextlib.suppress(RuntimeError):  # what tracing leaves behind has no memory
            sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


def held_bytes(device):
    return torch.cuda.memory_allocated() if device.type == "cuda" else live_tensor_bytes()


@contextlib.contextmanager
def raising(error, where, line):
    """Raise at the given line, counted over all that run in files with `where` in their name."""
    lines = itertools.count(1)

    def on_line(frame, event, _):
        if event == "line" and next(lines) == line:
            raise error
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if where in frame.f_code.co_filename else None)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # the trace is this thread's
            yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_error_anywhere_in_a_plan_leaks_nothing(pair, device, error):
    twins = pair(MLP(), ROWS)
    twins.step(ROWS)
    model, x = twins.optimized, batch(twins.optimized, ROWS)
    model.zero_grad()
    gc.collect()
    before = held_bytes(device)
    gc.disable()
    try:
        for line in itertools.count(1, 5):
            try:
                with raising(error, "<memopt plan>", line):
                    step(model, x)
            except error:
                continue
            break
        model.zero_grad()
        assert held_bytes(device) <= before
    finally:
        gc.enable()
    assert line > 30
    twins.step(ROWS)


@pytest.mark.parametrize("where", ["symbolic_convert", "joint.py", "lower.py", "search.py"])
def test_ctrl_c_while_planning(pair, where):
    pair(nn.Linear(6, 6)).step(ROWS)  # an interrupted import is beyond anyone's repair
    twins = pair(MLP())
    x = batch(twins.optimized, ROWS)
    with pytest.raises(KeyboardInterrupt), raising(KeyboardInterrupt, where, 150):
        step(twins.optimized, x)
    twins.step(ROWS)


def test_a_retained_graph_survives_an_interrupted_backward(pair):
    def scenario(model):
        def interrupt(_):
            raise KeyboardInterrupt

        loss = model(batch(model, ROWS)).square().sum()
        with model.middle.weight.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
            loss.backward(retain_graph=True)
        model.zero_grad()
        loss.backward()

    pair(MLP(), ROWS).check(scenario)


@pytest.mark.gpu
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_running_out_of_gpu_memory(during):
    eager = Tower(depth=3).cuda()
    model, x = memopt.optimize(copy.deepcopy(eager)), batch(eager, (1 << 19, 16))
    model(x).backward()
    model.zero_grad()
    gc.collect()
    before = torch.cuda.memory_allocated()

    def fail(_):
        torch.empty(1 << 50, device="cuda")

    with contextlib.ExitStack() as stack:
        if during == "forward":
            torch.cuda.empty_cache()
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            allowed = torch.cuda.memory_reserved() + (4 << 20)
            torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        else:
            stack.enter_context(model.blocks[2].up.weight.register_hook(fail))
        with pytest.raises(torch.OutOfMemoryError):
            model(x).backward()
    model.zero_grad()
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()  # drains autograd's queue
    assert torch.cuda.memory_allocated() <= before + 4096  # a hook's checks keep a small table
    model(x).backward()
    eager(x).backward()
    assert_same(grads(model), grads(eager), tolerance=2e-3)
    assert_planned(model)


@pytest.mark.gpu
def test_steps_on_side_streams():
    eager = Tower(depth=2).cuda()
    model = memopt.optimize(copy.deepcopy(eager), budget="min")
    batches = [batch(eager, (1 << 17, 16)) for _ in range(6)]
    expected = [torch.autograd.grad(eager(x), list(eager.parameters())) for x in batches]
    model(batches[0]).backward()
    torch.cuda.synchronize()
    streams, found = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.current_stream()], []
    for source, stream in zip(batches, itertools.cycle(streams)):
        with torch.cuda.stream(stream):
            x = torch.full_like(source, torch.nan)
            torch.cuda._sleep(50_000_000)  # work on any other stream would find the NaNs
            loss = model(x.copy_(source))
            found.append(torch.autograd.grad(loss, list(model.parameters())))
            del loss
    torch.cuda.synchronize()
    assert_same(found, expected, tolerance=2e-3)
    assert_planned(model)


def test_memory_is_flat_over_2000_steps(device):
    model = memopt.optimize(nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 6)).to(device))
    adam = torch.optim.Adam(model.parameters(), fused=True)
    rows = (1 << 17, 100_000, 7) if device.type == "cuda" else (64, 33, 7)

    def run(steps):
        for index in range(steps):
            step(model.train(), (rows[index % 3], 6))
            adam.step()
            if index % 20 == 0:
                with torch.no_grad():
                    model.eval()(batch(model, (rows[0], 6)))
        model.zero_grad()
        gc.collect()
        sys._clear_type_cache()  # it holds thousands of names that C code has looked up
        reserved = torch.cuda.memory_reserved() if device.type == "cuda" else 0
        return held_bytes(device), reserved, sys.getallocatedblocks()

    held, reserved, blocks = run(122)  # it ends on the same size as the next run
    held_later, reserved_later, blocks_later = run(2000)
    assert held_later <= held and reserved_later <= reserved
    assert blocks_later - blocks < 500  # less than one Python object in four steps
    assert_planned(model)


@pytest.mark.parametrize("stage", ["capture.joint.simplify_masks", "capture.joint.mark_gradients"])
def test_a_fault_in_capture_is_named_as_memopts_own(device, monkeypatch, stage):
    broken = {}
    exec(compile("def stage(_): assert False, 'on purpose'", memopt.__file__, "exec"), broken)
    monkeypatch.setattr(f"memopt.{stage}", broken["stage"])
    eager = MLP().to(device)
    model, x = memopt.optimize(copy.deepcopy(eager)), batch(eager, ROWS)
    with pytest.warns(memopt.MemoptWarning, match="(?s)a fault in memopt.*Traceback.*in stage"):
        assert model(x).equal(eager(x))
    assert list(memopt.status(model).eager_calls) == [
        "a fault in memopt: AssertionError: on purpose"
    ]


def test_a_fault_in_planning_is_not_blamed_on_the_model(monkeypatch):
    def broken(*_):
        raise IndexError("on purpose")

    def with_a_break(mlp, x):
        torch._dynamo.graph_break()
        return mlp(x)

    monkeypatch.setattr("memopt.plan.search.frontier", broken)
    with pytest.raises(IndexError, match="on purpose"):
        memopt.optimize(Lambda(with_a_break, MLP()), ROWS)
