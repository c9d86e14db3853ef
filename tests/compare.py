"""Compare an optimized module with PyTorch's own float64 result."""

import copy

import torch
from torch import nn

import memopt
from memopt.ir import Form

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Lambda(nn.Module):
    """`function(*modules, *inputs)` as a module."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def assert_planned(model):
    status = memopt.status(model)
    assert status.planned_calls and not status.eager_calls, status


def observe(model, inputs, dtype=None):
    """Outputs, gradients and buffers after one step, by name."""
    torch.manual_seed(1)
    model.zero_grad()
    inputs = [
        x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x
        for x in inputs
    ]
    outputs = model(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    trained = [out for out in outputs if out.requires_grad]
    # Small integers and halves, so that the upstream gradient is the same in every dtype.
    seeds = [
        (torch.arange(out.numel()) * 7 % 11 - 5).view(out.shape).to(out) / 2 for out in trained
    ]
    torch.autograd.backward(trained, seeds)
    found = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
    found |= {f"gradient of input {i}": x.grad for i, x in enumerate(inputs)}
    found |= {f"gradient of {name}": p.grad for name, p in model.named_parameters()}
    return found | {name: buffer.clone() for name, buffer in model.named_buffers()}


def assert_matches_eager(model, *inputs, **options):
    """An optimized copy must be as near to float64 as the dtype allows, or as eager is."""
    dtype = next(x.dtype for x in (*inputs, *model.parameters()) if x.is_floating_point())
    ours = memopt.optimize(copy.deepcopy(model), **options)
    truth = observe(copy.deepcopy(model).double(), inputs, torch.float64)
    theirs, got = observe(model, inputs), observe(ours, inputs)
    assert_planned(ours)
    for name, true in truth.items():
        assert (got[name] is None) == (true is None), name
        if true is None:
            continue
        assert (got[name].shape, got[name].dtype) == (true.shape, theirs[name].dtype), name
        finite = theirs[name].isfinite()
        torch.testing.assert_close(got[name][~finite], theirs[name][~finite], equal_nan=True)
        error, noise = ((each[name].double() - true)[finite].abs() for each in (got, theirs))
        if finite.any():
            allowed = TOLERANCE[dtype] * max(true[finite].abs().max(), 1e-3)
            assert error.max() <= max(allowed, 2 * noise.max()), f"{name}: off by {error.max():.3g}"
    return ours


def step_names(model):
    return [
        step.op.name for plan in memopt.status(model).plans for step in plan.schedule.instructions
    ]


def library_calls(model):
    steps = [step for plan in memopt.status(model).plans for step in plan.schedule.instructions]
    return {s.op.name for s in steps if s.op.form in (Form.ALLOCATES, Form.FILLS)}
