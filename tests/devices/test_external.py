"""`ExternalOp` against the module itself, on NumPy arrays and on CuPy's."""

import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import memopt
from memopt.devices import ExternalOp, borrow, history


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    torch.manual_seed(0)
    return pytest.importorskip(request.param)


def arrays(xp, tensors):
    return [xp.array(tensor.detach().cpu().numpy()) for tensor in tensors]


def blanks(xp, tensors):
    return [xp.full_like(array, np.nan) for array in arrays(xp, tensors)]


def assert_hold(filled, tensors):
    torch.testing.assert_close([borrow(array) for array in filled], list(tensors))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.ReLU(inplace=True), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()
        )
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x, gate):
        hidden = self.body(x)
        return hidden * gate, hidden.sum(1)


def test_matches_the_module(xp):
    device = borrow(xp.zeros(1)).device
    op = ExternalOp(TwoHeads())
    module = TwoHeads().to(device)  # other weights, which reach the op only as arrays
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 4), (5, 1)]]
    inputs, params = arrays(xp, leaves), arrays(xp, module.parameters())

    torch.manual_seed(1)
    results = module(*[leaf.clone() for leaf in leaves])
    upstream = [torch.randn_like(result) for result in results]
    wrt = [*leaves, *module.parameters()]
    grads = torch.autograd.grad(results, wrt, upstream, materialize_grads=True)

    assert op.output_shapes((5, 4), (5, 1)) == [(5, 6), (5,)]
    outputs, filled = blanks(xp, results), blanks(xp, wrt)
    torch.manual_seed(1)
    op.forward(inputs, params, outputs)
    assert_hold(outputs, results)
    torch.testing.assert_close(list(op.module.buffers()), [x.cpu() for x in module.buffers()])

    op.forward(arrays(xp, leaves), params, blanks(xp, results))  # draws another dropout mask
    torch.manual_seed(2)
    op.backward(inputs, params, arrays(xp, upstream), filled[:2], filled[2:])
    drawn = torch.rand(3, device=device)
    assert_hold(filled, grads)
    assert_hold(inputs, leaves)
    assert op.module.body[2].num_batches_tracked == 2
    assert all(parameter.grad is None for parameter in op.module.parameters())
    torch.manual_seed(2)
    assert torch.equal(drawn, torch.rand(3, device=device))


def test_trains_on_the_callers_weights(xp):
    op = ExternalOp(nn.Linear(3, 1, bias=False))
    x = xp.asarray(np.random.default_rng(0).standard_normal((32, 3), np.float32))
    truth = xp.asarray([[1, -2, 3]], "f4")
    weight, grad, y = xp.zeros_like(truth), xp.zeros_like(truth), xp.zeros((32, 1), "f4")
    for _ in range(40):
        op.forward(x, weight, y)
        op.backward(x, weight, (y - x @ truth.T) / 64, None, grad)
        weight -= grad
    assert abs(weight - truth).max() < 1e-3


def test_reads_the_callers_memory_itself(xp):
    seen = []
    module = nn.Linear(2, 2, bias=False)
    module.register_forward_pre_hook(
        lambda m, xs: seen.append([xs[0].data_ptr(), m.weight.data_ptr()])
    )
    x, weight = xp.ones((2, 2), "f4"), xp.ones((2, 2), "f4")
    ExternalOp(module).forward([x], [weight], [xp.empty_like(x)])
    assert seen[-1] == [borrow(x).data_ptr(), borrow(weight).data_ptr()]


def test_integer_inputs_named_params_and_skipped_gradients():
    op = ExternalOp(nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1)))
    assert op.param_names == ["0.weight", "1.weight", "1.bias"]
    assert op.output_shapes((3,), dtypes=[torch.int64]) == [(3, 1)]
    tokens, grad = np.array([1, 1, 3]), np.full((4, 2), np.nan, "f4")
    params = {"1.weight": np.array([[1, 10]], "f4")}
    op.backward([tokens], params, [np.ones((3, 1), "f4")], [None], {"0.weight": grad})
    assert grad.tolist() == [[0, 0], [2, 20], [0, 0], [1, 10]]


@pytest.mark.filterwarnings("error::memopt.MemoptWarning")
def test_an_optimized_module(xp):
    op = ExternalOp(memopt.optimize(nn.Sequential(nn.Linear(2, 1, bias=False), nn.ReLU())))
    x, weight = xp.asarray([[1, 2], [-1, -2]], "f4"), xp.asarray([[3, 4]], "f4")
    y, grad = xp.zeros(op.output_shapes(x.shape)[0], "f4"), xp.zeros_like(weight)
    op.forward(x, weight, y)
    op.backward(x, weight, xp.ones_like(y), None, grad)
    assert (y.tolist(), grad.tolist()) == ([[11], [0]], [[1, 2]])
    assert memopt.status(op.module).planned_calls == 2


def test_a_module_that_reads_values():
    class Branching(nn.Module):
        def forward(self, x):
            return x.neg_() if x.sum() < 0 else x + 1

    op, x, y = ExternalOp(Branching()), -np.ones(2), np.empty(2)
    assert op.output_shapes((7, 2)) == [(7, 2)]
    op.forward([x], [], [y])
    assert (x.tolist(), y.tolist()) == ([-1, -1], [1, 1])


def test_output_shapes_names_a_misfit():
    with pytest.raises(ValueError, match=r"inputs of shapes \[\(3, 5\)\]"):
        ExternalOp(nn.Linear(4, 2)).output_shapes((3, 5))


def frozen(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda c: c["outputs"].pop(), ValueError, "outputs has 1 arrays"),
        (lambda c: c["params"].pop(), ValueError, "params has 4 arrays"),
        (lambda c: c.update(params={"w": None}), ValueError, r"names \['w'\]"),
        (lambda c: c["params"].reverse(), ValueError, r"params\['unused'\] has shape"),
        (lambda c: c["outputs"].__setitem__(1, np.ones(4, "f4")), ValueError, r"\[1\] has shape"),
        (lambda c: c["outputs"].__setitem__(1, np.ones(5)), TypeError, r"\[1\] has dtype"),
        (lambda c: c["outputs"].append(frozen(c["outputs"].pop())), ValueError, "read-only"),
        (lambda c: c["outputs"].__setitem__(1, c["inputs"][0][:, 2]), ValueError, "overlap"),
        (lambda c: c["outputs"].__setitem__(1, c["outputs"][0][:, 2]), ValueError, "overlap"),
        (lambda c: c.update(stream=0), ValueError, "host arrays"),
    ],
)
def test_a_refused_forward_writes_nothing(change, error, cause):
    op = ExternalOp(TwoHeads())
    before = copy.deepcopy(op.module.state_dict())
    first = np.ones((5, 6), "f4")
    call = {
        "inputs": [np.ones((5, 4), "f4"), np.ones((5, 1), "f4")],
        "params": arrays(np, op.module.parameters()),
        "outputs": [first, np.ones(5, "f4")],
    }
    change(call)
    with pytest.raises(error, match=cause):
        op.forward(**call)
    assert (first == 1).all()
    torch.testing.assert_close(op.module.state_dict(), before)


def test_a_refused_backward_writes_nothing():
    op = ExternalOp(nn.Linear(2, 3, bias=False))
    x, grad_x, grad_y, grad_w = (np.ones(shape, "f4") for shape in [(4, 2), (4, 2), (4, 3), (3, 2)])
    with pytest.raises(ValueError, match=r"grad_params\[0\] is read-only"):
        op.backward(x, None, grad_y, grad_x, frozen(grad_w))
    with pytest.raises(ValueError, match=r"grad_outputs\[0\] has shape"):
        op.backward(x, None, grad_y.T, grad_x, grad_w)
    with pytest.raises(ValueError, match="overlap"):
        op.backward(x, None, grad_y, x, grad_w)
    assert (grad_x == 1).all() and (grad_w == 1).all() and (x == 1).all()


class Doing(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def factor_of(op, x, params=None):
    """Run forward, for a module that multiplies its input by something."""
    y = x * 0
    op.forward(x, params, y)
    return (y / x).tolist()


def gradient_of(op, x, params=None, **options):
    gradient = x * 0
    op.backward(x, params, x * 0 + 1, gradient, None, **options)
    return gradient.tolist()


def counting(m, x):
    m.calls += 1
    return x * m.calls


def assigning(m, x):
    m.count = m.count + 1
    return x * m.count


def noisy(kind):
    module = {
        "dropout": nn.Dropout(),
        "python": Doing(lambda m, x: x * random.randrange(1 << 20)),
        "numpy": Doing(lambda m, x: x * np.random.randint(1 << 20)),
        "numpy's generator": Doing(
            lambda m, x: x * int(m.source.integers(1 << 20)), source=np.random.default_rng(0)
        ),
        "torch's generator": Doing(
            lambda m, x: x * torch.rand(64, generator=m.source).to(x), source=torch.Generator()
        ),
        "attribute": Doing(counting, calls=0),
        "assigned buffer": Doing(assigning, count=nn.Buffer(torch.zeros(()))),
        "buffer in eval": Doing(
            lambda m, x: x * m.count.add_(1), count=nn.Buffer(torch.zeros(()))
        ).eval(),
    }[kind]
    return ExternalOp(module)


NOISY = pytest.mark.parametrize(
    "kind",
    [
        *("dropout", "python", "numpy", "numpy's generator", "torch's generator"),
        *("attribute", "assigned buffer", "buffer in eval"),
    ],
)


@NOISY
def test_backward_finds_its_forward_by_value_in_a_reused_array(xp, kind):
    op, x = noisy(kind), xp.ones(64, "f4")
    factors = []
    for value in (1, 2, -1):
        x.fill(value)
        factors.append(factor_of(op, x))
    assert factors[0] != factors[1] != factors[2]
    x.fill(2)
    assert gradient_of(op, x) == factors[1] == gradient_of(op, x)
    assert gradient_of(op, xp.ones(64, "f4")) == factors[0]
    assert factor_of(op, x) not in factors, "backward left the module in an earlier state"


@NOISY
def test_forwards_on_equal_values_are_named_or_refused(xp, kind):
    op, x = noisy(kind), xp.ones(64, "f4")
    outputs = [xp.empty_like(x) for _ in range(2)]
    calls = [op.forward(x, None, y) for y in outputs]
    with pytest.raises(ValueError, match="2 forward calls had these input values"):
        gradient_of(op, x.copy())
    assert gradient_of(op, x) == outputs[1].tolist()
    with pytest.raises(ValueError, match="Pass call="):
        gradient_of(op, x)
    assert [gradient_of(op, x, call=call) for call in calls] == [y.tolist() for y in outputs]


def test_steps_on_copies_of_one_batch(xp):
    op = noisy("dropout")
    for _ in range(3):
        assert factor_of(op, xp.ones(64, "f4")) == gradient_of(op, xp.ones(64, "f4"))


def test_the_address_of_a_freed_array_decides_nothing():
    op, x, memory = noisy("dropout"), np.ones(64, "f4"), np.ones(64, "f4")
    factor_of(op, x), factor_of(op, memory[:])
    with pytest.raises(ValueError, match="Pass call="):
        gradient_of(op, memory[:])


def test_other_weights_tell_two_forwards_apart():
    module = Doing(lambda m, x: nn.functional.dropout(x) * m.w, w=nn.Parameter(torch.ones(1)))
    op, x, weights = ExternalOp(module), np.ones(64, "f4"), [np.ones(1, "f4"), np.ones(1, "f4")]
    factors = [factor_of(op, x, weight) for weight in weights]
    assert [gradient_of(op, x, weight) for weight in weights] == factors


@pytest.mark.parametrize("kind", ["dropout", "assigned buffer"])
def test_a_forward_that_is_unknown_or_forgotten(kind, monkeypatch):
    monkeypatch.setattr(history, "REMEMBERED_CALLS", 2)
    op, x, y = noisy(kind), np.ones(64, "f4"), np.empty(64, "f4")
    with pytest.raises(ValueError, match="None of the last 2 forward calls"):
        gradient_of(op, x)
    call = op.forward(x, None, y)
    factor_of(op, 2 * x), factor_of(op, 4 * x)
    with pytest.raises(ValueError, match="None of the last 2 forward calls"):
        gradient_of(op, x)
    assert gradient_of(op, x, call=call) == y.tolist()
    with pytest.raises(ValueError, match="other shapes"):
        gradient_of(op, x[:3], call=call)
    with pytest.raises(TypeError, match="this operator's forward"):
        gradient_of(noisy(kind), x, call=call)


def test_batch_norm_in_training_needs_no_particular_forward():
    op, x = ExternalOp(nn.BatchNorm1d(2)), np.arange(8, dtype="f4").reshape(4, 2) + 1
    expected = gradient_of(op, x)
    factor_of(op, x), factor_of(op, x)
    assert gradient_of(op, x) == gradient_of(op, x) == gradient_of(op, x.copy()) == expected


def test_backward_has_the_mode_and_the_statistics_of_its_forward(xp):
    op, x = noisy("dropout"), xp.ones(64, "f4")
    factor = factor_of(op, x)
    op.module.eval()
    assert gradient_of(op, x) == factor and not op.module.training

    op, x = ExternalOp(nn.BatchNorm1d(2).eval()), xp.ones((4, 2), "f4")
    factor = factor_of(op, x)
    op.module.train()
    factor_of(op, 2 * x)
    np.testing.assert_allclose(gradient_of(op, x), factor, rtol=1e-5)


def test_backward_has_the_autocast_of_its_forward():
    op = ExternalOp(Doing(lambda m, x: (x @ torch.full((1, 1), 1.001, device=x.device)).float()))
    with torch.autocast("cpu", torch.bfloat16):
        factor = factor_of(op, np.ones((1, 1), "f4"))
    assert gradient_of(op, np.ones((1, 1), "f4")) == factor == [[1.0]]


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_dropout_between_recurrent_layers(device):
    layers = nn.RNN(8, 8, 2, nonlinearity="relu", bias=False, dropout=0.5)
    op = ExternalOp(Doing(lambda m, x: m.layers(x)[0], layers=layers).to(device))
    for _ in range(2):
        x, y, gradient = torch.rand(3, 4, 16, 8, device=device)
        op.forward(x, None, y)
        op.backward(x, None, torch.ones_like(x), gradient, None)
        # Without biases it is homogeneous in x, so Euler's theorem holds if the masks agree.
        assert (gradient * x).sum().item() == pytest.approx(y.sum().item(), rel=5e-3)


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x / 2

    @staticmethod
    def backward(context, gradient):
        return gradient.div_(2)


def in_a_later_call(m, x):
    m.calls += 1
    return x * (m.w.data.zero_() if m.calls > 1 else m.w)


def as_statistics(m, x):
    return x + nn.functional.batch_norm(x.expand(2, 4), m.w.data, x.new_ones(4), training=True)[0]


@pytest.mark.parametrize("wrap", [frozen, np.asarray])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * m.w.data.clamp_(-1, 1),
        lambda m, x: x * x.data.zero_(),
        lambda m, x: x * torch.neg(m.w.data, out=m.w.data),
        lambda m, x: x * (m.w.data.zero_() if torch.is_grad_enabled() else m.w),
        lambda m, x: Halving.apply(x),
        in_a_later_call,
        as_statistics,
    ],
)
def test_what_the_caller_gives_is_never_written(function, wrap):
    op = ExternalOp(Doing(function, w=nn.Parameter(torch.ones(4)), calls=0))
    x, weight, upstream = given = np.full((3, 4), [[2], [5], [3]], "f4")
    for _ in range(2):
        op.forward(wrap(x), wrap(weight), np.empty_like(x))
        op.backward(wrap(x), wrap(weight), wrap(upstream), np.empty_like(x), None)
    assert given.tolist() == [[2] * 4, [5] * 4, [3] * 4]


def test_read_only_memory_is_safe_from_what_no_probe_shows():
    x = frozen(np.ones(4, "f4"))
    lent = types.SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    op = ExternalOp(Doing(lambda m, x: x.mul_(2) if x.is_cpu else x))
    for given in (x, lent):
        op.forward([given], None, y := np.empty(4, "f4"))
        assert (x.tolist(), y.tolist()) == ([1] * 4, [2] * 4)


def test_under_another_default_device(xp):
    op, x = noisy("dropout"), xp.ones(64, "f4")
    with torch.device("cuda" if torch.cuda.is_available() else "meta"):
        assert factor_of(op, x) == gradient_of(op, x.copy())


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["object", "handle"])
def test_work_is_queued_on_the_callers_stream(form, stall):
    cupy = pytest.importorskip("cupy")
    op, stream = ExternalOp(nn.Linear(4, 4, bias=False)), cupy.cuda.Stream(non_blocking=True)
    given = stream if form == "object" else stream.ptr
    x, weight, y, grad_x, grad_w = (cupy.ones((4, 4), "f4") for _ in range(5))
    cupy.cuda.Device().synchronize()
    for value in (2, 3):  # the first round compiles, which outlasts the stall
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall(1_000_000_000)
        with stream:
            x.fill(value)
        op.forward(x, weight, y, stream=given)
        op.backward(x, weight, y, grad_x, grad_w, stream=given)
        queued = not stream.done
        with stream:
            assert (y.get() == 4 * value).all() and (grad_x.get() == 16 * value).all()
            assert (grad_w.get() == 16 * value**2).all()
    assert queued
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
