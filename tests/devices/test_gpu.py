"""The GPU wrapper. Without a GPU, the meta device shows where inputs would go."""

import collections
import copy
import dataclasses
import io
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import memopt
from memopt.devices import GPU, gpu, move, placement

needs_gpu = pytest.mark.gpu
CPU = torch.device("cpu")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    images: torch.Tensor
    name: str


class Echo(nn.Module):
    def forward(self, *args, **kwargs):
        return args, kwargs


class Sum(nn.Module):
    def forward(self, parts):
        return parts["a"] + 2 * parts["b"][0]


@pytest.fixture
def far(device):
    """A device other than the host."""
    return torch.device("cuda", 0) if device.type == "cuda" else torch.device("meta")


@pytest.fixture
def device(device):
    return placement.resolve(device)


def places(module):
    return {x.device for x in [*module.parameters(), *module.buffers()]}


def chain(*devices):
    torch.manual_seed(0)
    stages = [nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh()) for _ in devices]
    plain = copy.deepcopy(nn.Sequential(*stages))
    wrapped = [GPU(stage, device) for stage, device in zip(stages[:-1], devices)]
    return nn.Sequential(*wrapped, GPU(stages[-1], devices[-1], "cpu")), plain


def assert_trains_alike(model, plain, call=None):
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, plain)]
    for _ in range(3):
        x, target = torch.randn(2, 5, 6)
        grads = []
        for forward, optimizer in zip((call or model, plain), optimizers):
            leaf = x.clone().requires_grad_()
            optimizer.zero_grad()
            (forward(leaf) - target).square().mean().backward()
            optimizer.step()
            grads.append(leaf.grad)
        torch.testing.assert_close(*grads)
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.cpu(), theirs)


def test_nested_inputs_move_and_keep_their_types(far):
    x = torch.randn(3, 2)
    ordered = collections.OrderedDict(b=x, a=None)
    (pair, batch, packed), kwargs = GPU(Echo(), far)(
        Pair(x, [x, 7]),
        Batch(x, "cats"),
        pack_sequence([x]),
        ordered=ordered,
        frozen=types.MappingProxyType({"x": x}),
    )
    moved = pair.left
    assert moved.device == far
    assert pair.right[0] is batch.images is kwargs["ordered"]["b"] is kwargs["frozen"]["x"] is moved
    assert (pair.right[1], batch.name, list(kwargs["ordered"])) == (7, "cats", ["b", "a"])
    assert (packed.data.device, packed.batch_sizes.device) == (far, CPU)
    assert ordered["b"] is x


def test_nothing_in_place_is_copied(device):
    value = [torch.randn(2, device=device), {"y": torch.randn(2, device=device)}]
    assert GPU(Echo(), device, device)(value)[0][0] is value


def test_gradients_return_to_each_inputs_device(device):
    a = torch.randn(1 << 21, requires_grad=True)  # large enough to be staged
    b = torch.randn(1 << 21, device=device, requires_grad=True)
    y = GPU(Sum(), device, "cpu")({"a": a, "b": [b]})
    torch.testing.assert_close(y, a + 2 * b.cpu())
    upstream = torch.randn(1 << 21)
    y.backward(upstream)
    assert torch.equal(a.grad, upstream)
    assert torch.equal(b.grad, 2 * upstream.to(device))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_move_has_every_derivative(device):
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)

    def there_and_back(x):
        return move.Move.apply(move.Move.apply(x.t(), device).sin(), CPU)

    assert torch.autograd.gradcheck(there_and_back, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(there_and_back, x)
    model = GPU(nn.Tanh(), device, "cpu")
    grads = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
    torch.testing.assert_close(grads, 1 - x.tanh() ** 2)


def test_a_chain_trains(device):
    assert_trains_alike(*chain(device, "cpu", device))


@needs_gpu
def test_a_chain_trains_across_gpus(two_gpus):
    assert_trains_alike(*chain(*two_gpus, 0))
    assert torch.cuda.current_device() == 0


@needs_gpu
def test_the_current_device_is_the_modules_during_the_call_only(two_gpus):
    class Fails(nn.Module):
        def forward(self):
            raise RuntimeError(f"on {torch.cuda.current_device()}")

    with pytest.raises(RuntimeError, match="on 1"):
        GPU(Fails(), 1)()
    assert torch.cuda.current_device() == 0


def test_inner_wrappers_and_opted_out_modules_keep_their_place(far):
    table, inner, rest = nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2)
    table.keep_device = True
    table(torch.randn(3, 2)).sum().backward()
    model = GPU(nn.Sequential(table, GPU(inner, "cpu"), rest), "cpu")
    assert model.set_device(far) is model
    assert (places(table), places(inner), places(rest)) == ({CPU}, {CPU}, {far})
    assert table.weight.grad.device == CPU
    assert f"device={far}" in repr(model)


def test_casts_keep_the_placement(device):
    model, plain = chain(device, "cpu")
    model.double()
    assert [places(stage) for stage in model] == [{device}, {CPU}]
    assert not any(stage.pass_through for stage in model)
    x = torch.randn(4, 6, dtype=torch.float64)
    torch.testing.assert_close(model(x), plain.double()(x))


@needs_gpu
def test_cuda_on_a_parent_keeps_the_placement():
    hosted, loose, kept = nn.Conv2d(2, 2, 3), nn.Linear(2, 2), nn.Linear(2, 2)
    kept.keep_device = True
    parent = nn.Sequential(GPU(nn.Sequential(GPU(hosted, "cpu"), kept), 0), loose)
    parent.cuda()
    parent.to("cuda", torch.float64, memory_format=torch.channels_last)
    assert places(hosted) == places(kept) == {CPU}
    assert loose.weight.is_cuda
    assert {x.dtype for x in parent.parameters()} == {torch.float64}
    assert hosted.weight.is_contiguous(memory_format=torch.channels_last)


@needs_gpu
def test_cpu_makes_a_pass_through_until_cuda():
    model = nn.Sequential(GPU(nn.Linear(2, 2), 0, outdevice=0))
    x = torch.randn(3, 2)
    expected = model(x)
    model.cpu().double().float()
    assert places(model) == {CPU}
    torch.testing.assert_close(copy.deepcopy(model)(x), expected.cpu())
    torch.testing.assert_close(model.cuda()(x), expected)


@needs_gpu
def test_a_module_built_on_meta_lands_on_its_device():
    parent = nn.Sequential(GPU(nn.Linear(2, 2, device="meta"), "cpu"))
    assert places(parent.to_empty(device="cuda")) == {CPU}


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def load(data, **options):
    return torch.load(io.BytesIO(data), weights_only=False, **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: load(saved(model)),
        lambda model: load(saved(model), map_location="cpu"),
    ],
    ids=["deepcopy", "pickle", "torch.save", "map_location"],
)
def test_copies_are_placed_and_independent(device, duplicate):
    model, plain = chain(device, "cpu", device)
    model[2].module[0].weight = model[0].module[0].weight
    plain[2][0].weight = plain[0][0].weight
    twin = duplicate(model)
    model[0].module[0].weight.data.zero_()
    assert [places(stage) for stage in twin] == [{device}, {CPU}, {device}]
    assert_trains_alike(twin, plain)


def test_loading_without_the_device_warns_and_falls_back(device, monkeypatch):
    model = GPU(nn.Linear(2, 2), "cpu")
    x = torch.randn(3, 2)
    expected = model(x)
    model.device = torch.device("cuda", 63)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:63")
        wrapper, bare = saved(model), saved(model.module)
    with pytest.warns(memopt.MemoptWarning, match=f"saved on cuda:63.*using {device}"):
        loaded = load(wrapper)
    assert places(loaded) == {device}
    torch.testing.assert_close(loaded(x).cpu(), expected)
    with pytest.raises(RuntimeError, match="CUDA device"):  # other loads are as strict as ever
        load(bare)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "FORMAT_VERSION", 2)
        data = saved(GPU(nn.ReLU(), "cpu"))
    with pytest.raises(ValueError, match="saved in format 2"):
        load(data)


@pytest.mark.parametrize(
    "name", [63, -1, 256, "cuda:63", "cuda:256", "gpu", torch.device("cuda:63")]
)
def test_a_missing_device_is_named_and_nothing_moves(far, name):
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="does not exist"):
        GPU(layer, far, outdevice=name)
    model = GPU(layer, "cpu")
    with pytest.raises(ValueError, match="does not exist"):
        model.set_device(name)
    assert places(model) == {model.device} == {CPU}


@pytest.mark.parametrize("arguments", [(nn.ReLU(), 0.0), (nn.ReLU(), True), (torch.relu, "cpu")])
def test_wrong_types(arguments):
    with pytest.raises(TypeError, match="not"):
        GPU(*arguments)


def test_a_chain_compiles_as_one_graph(device):
    model, plain = chain(device, "cpu", device)
    assert_trains_alike(model, plain, torch.compile(model, backend="aot_eager", fullgraph=True))


def test_nested_inputs_compile_as_one_graph(far):
    x = torch.randn(2)
    compiled = torch.compile(GPU(Echo(), far), backend="eager", fullgraph=True)
    (pair, batch), kwargs = compiled(
        Pair(x, [x, 7]), Batch(x, "cats"), a={"x": x}, b=collections.OrderedDict(x=x)
    )
    moved = pair.left, pair.right[0], batch.images, kwargs["a"]["x"], kwargs["b"]["x"]
    assert {x.device for x in moved} == {far}


def assert_planned(model):
    status = memopt.status(model)
    assert status.planned_calls > 0 and not status.eager_calls


@pytest.mark.parametrize("middle", ["same", "host"])
def test_optimize_around_a_chain(device, middle):
    if middle == "host" and device == CPU:
        pytest.skip("needs a CUDA device")
    model, plain = chain(device, device if middle == "same" else "cpu", device)
    assert_trains_alike(memopt.optimize(model), plain)
    assert_planned(model)


def test_optimize_inside_a_chain(device):
    model, plain = chain("cpu", device)
    for stage in model:
        memopt.optimize(stage.module)
    assert_trains_alike(model, plain)
    for stage in model:
        assert_planned(stage.module)


def test_an_optimized_module_can_be_wrapped_and_moved(device):
    model, plain = chain("cpu")
    memopt.optimize(model[0].module, (5, 6))
    model[0].set_device(device)
    assert_trains_alike(model, plain)
    assert_planned(model[0].module)


def test_an_optimized_wrapper_can_be_copied(device):
    (wrapper,), plain = chain(device)
    memopt.optimize(wrapper)
    twins = copy.deepcopy(wrapper), load(saved(wrapper))
    for model in (*twins, wrapper):
        assert_trains_alike(model, copy.deepcopy(plain))
    assert_planned(wrapper)
