"""How long outputs, graphs and batches live."""

import gc
import weakref

import pytest
import torch
from compare import Lambda
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    ConvNet,
    batch,
    grads,
    loss_of,
    step,
)
from torch.nn import functional as F

pytestmark = pytest.mark.settings(sharing="module_type")


def test_outputs_kept_across_calls(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.check(lambda model: [step(model, IMAGES).detach() for _ in range(3)])

    @torch.no_grad()
    def predict(model):
        return [model.eval()(batch(model, IMAGES)) for _ in range(3)]

    first, second, _ = twins.check(predict)
    assert not torch.equal(first, second)


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_siamese_forwards_then_one_backward(pair):
    twins = pair(ConvNet(), IMAGES)

    def scenario(model):
        anchor, near, far = (model(batch(model, IMAGES)) for _ in range(3))
        F.triplet_margin_loss(anchor, near, far, margin=10.0).backward()
        return anchor, near, far

    twins.check(scenario)


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_retain_graph_after_ordinary_steps(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def scenario(model):
        model.zero_grad()
        output = model(batch(model, IMAGES))
        (probe,) = torch.autograd.grad(output.sum(), model.head.weight, retain_graph=True)
        assert all(p.grad is None for p in model.parameters())
        loss_of(output).backward(retain_graph=True)
        after_first = grads(model)
        output.sin().sum().backward()
        return output, probe, after_first

    twins.check(scenario)


@pytest.mark.may_fall_back
def test_gradient_penalty(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def scenario(model):
        model.zero_grad()
        x = batch(model, IMAGES).requires_grad_()
        score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        (score.mean() + 10 * penalty).backward()
        return slope, x.grad

    twins.check(scenario)
    twins.step(IMAGES)


@pytest.mark.may_fall_back
def test_gradient_penalty_through_math_attention(pair):
    class Attention(MLP):
        def forward(self, x):
            h = self.first(x)
            return F.scaled_dot_product_attention(h, h, h)

    def scenario(model):
        x = batch(model, (2, 2, *ROWS)).requires_grad_()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = model(x)
        (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        gradient.square().sum().backward()

    pair(Attention()).check(scenario)


@pytest.mark.may_run_eagerly
def test_per_sample_gradients_with_torch_func(pair):
    twins = pair(MLP(), ROWS)
    twins.step(ROWS)

    def scenario(model):
        def loss(weights, row):
            return loss_of(torch.func.functional_call(model, weights, (row[None],)))

        weights = {name: 0.5 * p.detach() for name, p in model.named_parameters()}
        per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))
        return per_sample(weights, batch(model, ROWS))

    twins.check(scenario)
    twins.step(ROWS)


def test_gradient_accumulation(pair):
    twins = pair(ConvNet(), IMAGES)

    def scenario(model):
        model.zero_grad(set_to_none=False)
        for _ in range(3):
            (loss_of(model(batch(model, IMAGES))) / 3).backward()
        # A pipeline schedule: several forwards in flight, finished out of order.
        pending = [loss_of(model(batch(model, IMAGES))) for _ in range(3)]
        for i in (1, 0, 2):
            pending[i].backward()
        return pending

    twins.check(scenario)
    twins.check(scenario)


def test_forward_without_backward(pair):
    twins = pair(ConvNet(), IMAGES)

    def scenario(model):
        model(batch(model, IMAGES))
        logged = model(batch(model, IMAGES))
        trained = model(batch(model, IMAGES))
        with torch.no_grad():
            target = model(batch(model, IMAGES))
        loss_of(trained - target).backward()
        return logged, trained, target

    twins.check(scenario)
    twins.step(IMAGES)


def test_finished_and_abandoned_steps_free_their_batch(pair):
    twins = pair(ConvNet(), IMAGES)
    for _ in range(2):
        twins.step(IMAGES)

    def batch_is_freed(model, backward):
        x = batch(model, IMAGES)
        storage = weakref.ref(x.untyped_storage())
        loss = loss_of(model(x))
        if backward:
            loss.backward()
        del x, loss
        return storage() is None

    gc.disable()  # Memory that waits for the cycle collector causes out-of-memory.
    try:
        assert twins.check(lambda model: batch_is_freed(model, backward=True))
        assert twins.check(lambda model: batch_is_freed(model, backward=False))
    finally:
        gc.enable()


@pytest.mark.may_fall_back
def test_training_continues_after_exceptions(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def malformed_batch(model):
        with pytest.raises(RuntimeError, match="channels"):
            model(batch(model, (4, 5, 8, 8)))
        return step(model, IMAGES)

    def interrupted_backward(model):
        def interrupt(grad):
            raise MemoryError

        weight = model.block.conv2.weight
        with weight.register_hook(interrupt), pytest.raises(MemoryError):
            step(model, IMAGES)
        return step(model, IMAGES)

    twins.check(malformed_batch)
    twins.check(interrupted_backward)


@pytest.mark.may_fall_back
def test_exception_in_forward_keeps_its_type_and_earlier_updates(pair):
    class Picky(ConvNet):
        def forward(self, x):
            h = self.stem(x)
            if x.shape[-1] % 4:
                raise ValueError("width must be a multiple of four")
            return self.head(self.block(h).mean((2, 3)))

    twins = pair(Picky(), IMAGES)
    twins.step(IMAGES)

    def scenario(model):
        with pytest.raises(ValueError, match="multiple of four"):
            model(batch(model, (4, 3, 8, 6)))
        return step(model, IMAGES)

    twins.check(scenario)
    assert twins.optimized.stem[1].num_batches_tracked == 3
    assert twins.optimized.block.norm1.num_batches_tracked == 2


@pytest.mark.may_fall_back
def test_learning_to_learn_through_functional_call(pair):
    def scenario(model):
        weights, x = dict(model.named_parameters()), batch(model, ROWS)
        slopes = torch.autograd.grad(loss_of(model(x)), [*weights.values()], create_graph=True)
        adapted = {name: weights[name] - 0.01 * slope for name, slope in zip(weights, slopes)}
        loss_of(torch.func.functional_call(model, adapted, (x,))).backward()

    pair(MLP()).check(scenario)


def test_a_second_backward_is_still_an_error(pair):
    def scenario(model):
        loss = loss_of(model(batch(model, ROWS)))
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()

    pair(MLP()).check(scenario)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_tracing_custom_functions_leaves_no_tensors_behind(pair):
    def cubes(mlp, x):
        x = mlp(x).repeat(1, 13)
        for _ in range(12):
            x = Cube.apply(x.tanh())
        return x

    pair(Lambda(cubes, MLP())).step(ROWS)
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    assert not [tensor for tensor in tensors if tensor.shape == (ROWS[0], 13 * ROWS[1])]
