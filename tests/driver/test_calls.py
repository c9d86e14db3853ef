"""Whatever is called gets planned: submodules, functions, and a `forward` that was replaced."""

import copy
import functools
import io
import types
import warnings

import pytest
import torch
from compare import assert_planned
from driver.twins import MLP, ROWS, TALL, Block, assert_same, batch, grads, loss_of, step
from memory import peak_bytes, weights_freed_at_once
from torch import nn
from torch.utils.checkpoint import checkpoint

import memopt

pytestmark = pytest.mark.filterwarnings("error::memopt.MemoptWarning")


class Codec(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.encoder, self.bridge = Block(), nn.Linear(16, 16)
        self.decoder = nn.Sequential(*(Block() for _ in range(depth)))

    def decode(self, z):
        return self.decoder(self.bridge(z))

    def forward(self, x):
        return self.decode(self.encoder(x))


def decode(model, shape=(5, 16)):
    model.zero_grad()
    output = model.decode(batch(model, shape))
    output.square().mean().backward()
    return output.detach()


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_another_method_is_planned_and_saves_memory(pair, device):
    twins = pair(Codec(depth=6))
    twins.check(lambda model: decode(model, TALL))
    ours, eager = (
        peak_bytes(lambda model=model: decode(model, TALL), device)
        for model in (twins.optimized, twins.eager)
    )
    assert ours < 0.5 * eager
    status = memopt.status(twins.optimized)
    assert status.planned_calls == 2 and 0.9 < status.planned_share < 1  # all but the bridge


def test_the_parts_of_a_call_of_the_model_are_not_planned_apart(pair):
    twins = pair(Codec())
    # With a hook, Dynamo reads all that `Module.__call__` does.
    twins.change(lambda model: model.decoder.register_forward_hook(lambda *call: 2 * call[2]))
    twins.step((5, 16))
    status = memopt.status(twins.optimized)
    assert (status.planned_calls, len(status.plans), status.planned_share) == (1, 1, 1)
    twins.check(decode)


@pytest.mark.may_run_eagerly
def test_an_eager_call_stays_eager_when_a_checkpoint_repeats_it(pair):
    def scenario(model):
        x = batch(model, (5, 16))
        checkpoint(model.decoder, x, use_reentrant=False).square().sum().backward()

    twins = pair(Codec())
    with pytest.warns(memopt.MemoptWarning, match="saved-tensor hooks"):
        twins.check(scenario)
    status = memopt.status(twins.optimized)
    assert (status.planned_calls, [*status.eager_calls.values()]) == (0, [1])
    assert status.planned_share == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_plans_its_own_parts(pair, duplicate):
    twins = pair(Codec())
    original, twins.optimized = twins.optimized, duplicate(twins.optimized)
    decode(original)
    nn.init.zeros_(original.decoder[0].up.weight)
    twins.check(decode)
    assert memopt.status(twins.optimized).planned_calls == 1
    assert memopt.status(original).planned_calls == 1


def test_a_replica_of_a_part_uses_its_own_weights(pair):
    def scenario(model):
        replica = model.encoder._replicate_for_data_parallel()  # as `nn.DataParallel` does
        replica.up = copy.deepcopy(model.decoder[0].up)
        return model.encoder(x := batch(model, (5, 16))), replica(x)

    original, replica = pair(Codec()).check(scenario)
    assert not torch.allclose(original, replica)


def test_parts_are_plain_when_saved_alone_or_restored():
    model = Codec()
    model.recurrent = nn.GRU(2, 2)  # it pickles all its attributes
    names = [set(vars(each)) for each in model.modules()]
    memopt.optimize(model)
    torch.save([model.decoder, model.recurrent], file := io.BytesIO())
    assert b"memopt" not in file.getvalue()
    memopt.restore(model)
    assert [set(vars(each)) for each in model.modules()] == names


def test_a_model_whose_part_was_planned_is_freed_at_once(device):
    model = memopt.optimize(Codec().to(device))
    decode(model)
    with weights_freed_at_once(model.state_dict().values()):
        del model


def test_the_users_compile_of_a_part_is_left_to_it(device):
    model, graphs = memopt.optimize(Codec().to(device)), []
    model.encoder.up.register_forward_hook(lambda *call: 2 * call[2])

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    torch.compile(model.encoder, backend=backend, fullgraph=True)(batch(model, (5, 16)))
    assert len(graphs) == 1 and not memopt.status(model).called


def test_a_replaced_forward_has_its_backbone_planned(pair):
    def forward(self, x):
        return self.decoder(x) @ self.bridge.weight

    twins = pair(Codec())
    twins.change(lambda model: setattr(model, "forward", types.MethodType(forward, model)))
    twins.step((5, 16))


@pytest.mark.may_run_eagerly
@pytest.mark.parametrize("way", ["through the class", "replaced", "replaced by functions"])
def test_a_bypassed_model_gets_one_warning(pair, way):
    twins = pair(MLP())
    forwards = {"replaced": lambda model, x: MLP.forward(model, x)}
    forwards["replaced by functions"] = lambda model, x: x @ model.first.weight.T

    def scenario(model):
        if way not in forwards:
            return MLP.forward(model, batch(model, ROWS))
        model.forward = functools.partial(forwards[way], model)
        return model(batch(model, ROWS))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            twins.check(scenario)
    (warning,) = caught
    assert "without its forward" in str(warning.message) and "tests" in warning.filename
    status = memopt.status(twins.optimized)
    assert ([*status.eager_calls.values()], status.planned_share) == ([3], 0)


def test_status_tells_never_optimized_from_never_called(device):
    def state():
        status = memopt.status(model)
        return status.optimized, status.called, status.planned_share

    model = MLP().to(device)
    assert state() == (False, False, None)
    memopt.optimize(model, ROWS)
    assert state() == (True, False, None)
    step(model, ROWS)
    assert state() == (True, True, 1)
    memopt.restore(model)
    assert state() == (False, False, None)


class Opaque(torch.autograd.Function):
    """Dynamo cannot capture it. It saves `copies` of its input."""

    @staticmethod
    def forward(ctx, x, copies):
        torch._dynamo.graph_break()
        ctx.save_for_backward(x.repeat(copies, 1))
        return x.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0][: TALL[0]]
        return 2 * gradient * x / x.numel(), None


@pytest.mark.may_fall_back
@pytest.mark.parametrize("copies", [1, 40])
def test_a_custom_function_between_graphs_is_counted_if_it_saves_much(pair, copies):
    class Headed(Codec):
        def forward(self, x):
            return Opaque.apply(self.decoder(x), copies)

    twins = pair(Headed(depth=2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        twins.step(TALL)
    status = memopt.status(twins.optimized)
    assert len(status.plans) == 1 and bool(status.eager_calls) == (copies == 40)
    eager, saved = status.plans[0].eager_peak_bytes, copies * batch(twins.eager, TALL).nbytes
    assert status.planned_share == pytest.approx(eager / (eager + saved), rel=0.01)


def test_a_function_is_planned_with_its_loss(device):
    model = Codec(depth=4).to(device, torch.float64)
    x = batch(model, TALL)

    def loss(x, *, power):
        """With tensors that dwarf the model's."""
        return model(x).repeat(1, 8).tanh().abs().add(1).pow(power).mean()

    def run(function):
        model.zero_grad()
        (value := function(x, power=3)).backward()
        return value, grads(model)

    planned = memopt.optimize(loss, example_inputs=x, example_kwargs={"power": 3}, budget=0.5)
    assert memopt.status(planned).plans and not memopt.status(planned).called
    assert planned.__doc__ == loss.__doc__ and not memopt.status(loss).optimized
    assert_same(run(planned), run(loss))
    assert peak_bytes(lambda: run(planned), device) < 0.53 * peak_bytes(lambda: run(loss), device)
    assert_planned(planned)
    assert memopt.restore(planned) is planned
    assert_same(run(planned), run(loss), tolerance=0)
    assert not memopt.status(planned).optimized


def test_optimized_models_and_functions_join_a_functions_plan(device):
    def loss(model, x):
        return inner(model(x))

    eager, inner = MLP().to(device), memopt.optimize(loss_of)
    model, planned = memopt.optimize(copy.deepcopy(eager)), memopt.optimize(loss)
    planned(model, x := batch(eager, ROWS)).backward()
    step(eager, x)
    assert_same(grads(model), grads(eager))
    assert_planned(planned)
    assert len(memopt.status(planned).plans) == 1
    assert not memopt.status(model).called and not memopt.status(inner).called


def test_a_whole_training_step_is_not_run_by_optimize_and_trains_as_in_eager(device):
    def trainer(model):
        adam = torch.optim.Adam(model.parameters(), lr=0.01)

        def train(x):
            adam.zero_grad()
            (loss := loss_of(model(x))).backward()
            adam.step()
            return loss.item()

        return train

    eager = MLP().to(device, torch.float64)
    model, x = copy.deepcopy(eager), batch(eager, ROWS)
    planned, plain = memopt.optimize(trainer(model), example_inputs=x), trainer(eager)
    assert [planned(x) for _ in range(3)] == pytest.approx([plain(x) for _ in range(3)])
    assert_same(model.state_dict(), eager.state_dict())
    assert memopt.status(planned).planned_calls == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_planned_method_is_copied_with_its_model(device, duplicate):
    eager = Codec().to(device)
    original = copy.deepcopy(eager)
    original.decode = memopt.optimize(original.decode)
    model, x = duplicate(original), batch(eager, (5, 16))
    nn.init.zeros_(original.bridge.weight)
    assert_same(model.decode(x), eager.decode(x))
    assert memopt.status(model.decode).planned_share == 1
    assert not memopt.status(original.decode).called


def test_optimize_decorates_a_method(device):
    class Task(MLP):
        @memopt.optimize
        def loss(self, x):
            return loss_of(self(x))

    for model in (Task().to(device), Task().to(device)):
        x = batch(model, ROWS)
        assert_same(model.loss(x), loss_of(model(x)))
    assert memopt.status(model.loss).planned_calls == 2


def test_a_function_may_call_torchscript(device):
    scripted, model = torch.jit.script(nn.Tanh()), MLP().to(device)

    def loss(x):
        return loss_of(model(scripted(x)))

    planned, x = memopt.optimize(loss), batch(model, ROWS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_same(planned(x), loss(x))
    assert memopt.status(planned).planned_calls == 1
