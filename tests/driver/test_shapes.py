"""Shapes and layouts."""

import pytest
import torch
from driver.twins import (
    IMAGES,
    ConvNet,
    batch,
    grads,
)


def test_smaller_last_batch(pair):
    twins = pair(ConvNet(), IMAGES)
    for size in (4, 4, 3, 4, 1, 4):
        assert len(twins.step((size, 3, 8, 8))) == size


def test_many_different_shapes(pair):
    twins = pair(ConvNet(), IMAGES, kernels="auto")
    shapes = [(2 + i % 5, 3, 6 + i, 17 - i % 11) for i in range(10)]
    for shape in [*shapes, IMAGES]:
        twins.step(shape)


def test_an_output_of_overlapping_windows(pair):
    class Windows(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).unfold(1, 3, 1)

    pair(Windows(6, 6)).step((5, 6))


@pytest.mark.may_run_eagerly
def test_empty_batch(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)
    assert twins.step((0, 3, 8, 8)).shape == (0, 3)
    twins.step(IMAGES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_expanded_and_transposed_grad_outputs(pair, dtype):
    class Features(ConvNet):
        def forward(self, x):
            return self.block(self.stem(x))

    twins = pair(Features(), IMAGES, dtype=dtype)

    def scenario(model):
        seen = []
        for grad_output in (
            batch(model, ()).expand(4, 6, 4, 4),  # What output.sum() sends back.
            batch(model, (1, 6, 1, 1)).expand(4, 6, 4, 4),
            batch(model, (4, 4, 4, 6)).transpose(1, 3),
        ):
            model.zero_grad()
            model(batch(model, IMAGES)).backward(grad_output)
            seen.append((grad_output, grads(model)))
        return seen

    twins.check(scenario)
