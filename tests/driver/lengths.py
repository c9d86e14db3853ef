"""A comparison with an eager twin over several lengths, for models that return their loss."""

import torch
from driver.twins import assert_same, grads
from memory import peak_bytes

import memopt


def check_lengths(eager, optimized, inputs_for, lengths, share, tolerance=1e-4):
    """At each length: eager's numbers, nothing run eagerly, and at most `share` of its peak."""
    for length in lengths:
        inputs = inputs_for(length)
        expected, eager_peak = _observe(eager, inputs)
        actual, peak = _observe(optimized, inputs)
        assert_same(actual, expected, f"length {length}", tolerance=tolerance)
        assert memopt.status(optimized).eager_calls == {}
        assert peak <= share * eager_peak, f"length {length}: {peak / eager_peak:.2f} of eager"


def _observe(model, inputs):
    def step():
        output = model(**inputs)
        loss = getattr(output, "loss", output)
        loss.backward()
        return loss.detach()

    model.zero_grad()
    seen = step(), grads(model)
    step()  # an 8-bit layer moves its state in its first call, and is traced again
    model.zero_grad()
    return seen, peak_bytes(step, seen[0].device)


def tokens(device):
    def inputs_for(length):
        ids = torch.randint(3, 32, (4, length), device=device)
        return {"input_ids": ids, "labels": ids}

    return inputs_for


def planned_ops(model):
    """The instructions of its latest plan."""
    return memopt.status(model).plans[-1].schedule.instructions
