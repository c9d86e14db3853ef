"""Tiny models, and a harness that compares an optimized model with its eager twin."""

import copy

import torch
from memory import peak_bytes
from torch import nn

IMAGES = (4, 3, 8, 8)
ROWS = (5, 6)
TALL = (2048, 16)

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 3e-2}


class Residual(nn.Module):
    """A ResNet block, with the customary in-place addition and activations."""

    def __init__(self, width, **norm_options):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(width, **norm_options)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(width, **norm_options)

    def forward(self, x):
        y = self.norm1(self.conv1(x)).relu_()
        y = self.norm2(self.conv2(y))
        y += x
        return y.relu_()


class ConvNet(nn.Module):
    """Classifies images of any size; made for IMAGES."""

    def __init__(self, **norm_options):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 6, 3, padding=1, bias=False),
            nn.BatchNorm2d(6, **norm_options),
            nn.LeakyReLU(0.1),
            nn.MaxPool2d(2),
        )
        self.block = Residual(6, **norm_options)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(6, 3)
        # Scales of 1 and shifts of 0 would hide mistakes in a fused batch norm.
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.affine:
                nn.init.uniform_(layer.weight, 0.5, 1.5)
                nn.init.uniform_(layer.bias, -0.5, 0.5)

    def forward(self, x):
        return self.head(self.drop(self.block(self.stem(x)).mean((2, 3))))


class MLP(nn.Module):
    """A smooth, stateless network that keeps the shape of its input; made for ROWS."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 16)
        self.norm = nn.LayerNorm(16)
        self.middle = nn.Linear(16, 16)
        self.last = nn.Linear(16, 6)

    def forward(self, x):
        h = nn.functional.gelu(self.first(x))
        h = h + self.middle(self.norm(h)).tanh()
        return self.last(h)


def batch(model, shape):
    """Random data with the dtype and device of the model."""
    weight = next(model.parameters())
    return torch.randn(shape, dtype=weight.dtype, device=weight.device)


def loss_of(output):
    """A scalar whose gradient is different for every element of the output."""
    ramp = torch.arange(output.numel(), dtype=output.dtype, device=output.device)
    return (output - ramp.cos().view(output.shape)).square().sum()


def step(model, x):
    """Run forward and backward from cleared gradients; x is a tensor or a shape."""
    model.zero_grad()
    output = model(x if isinstance(x, torch.Tensor) else batch(model, x))
    loss_of(output).backward()
    return output


def grads(model):
    """A copy of every parameter's gradient, None included."""
    return {
        name: None if p.grad is None else p.grad.detach().clone()
        for name, p in model.named_parameters()
    }


def rng_state(device):
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return states


def assert_same(actual, expected, where="value", *, tolerance=None, allow_nan=False):
    """Compare nested containers of tensors and plain values."""
    options = {"tolerance": tolerance, "allow_nan": allow_nan}
    assert type(actual) is type(expected), (
        f"{where}: got {type(actual).__name__}, expected {type(expected).__name__}"
    )
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{where}: keys differ"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]", **options)
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), (
            f"{where}: got {len(actual)} items, expected {len(expected)}"
        )
        for i, item in enumerate(expected):
            assert_same(actual[i], item, f"{where}[{i}]", **options)
    elif isinstance(expected, torch.Tensor):
        assert actual.requires_grad == expected.requires_grad, f"{where}: requires_grad"
        assert actual.layout == expected.layout, f"{where}: layout"
        actual, expected, rtol, atol = actual.to_dense(), expected.to_dense(), 0, 0
        if expected.is_floating_point() and expected.numel():
            rtol = TOLERANCE[expected.dtype] if tolerance is None else tolerance
            largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
            atol = rtol * max(largest, 1e-2)
        torch.testing.assert_close(
            actual,
            expected,
            rtol=rtol,
            atol=atol,
            equal_nan=allow_nan,
            msg=lambda text: f"{where}: {text}",
        )
    else:
        assert actual == expected, f"{where}: got {actual!r}, expected {expected!r}"


class Twins:
    """An untouched model (`eager`) and an optimized deep copy of it (`optimized`)."""

    def __init__(self, optimize, device, model, *args, dtype, **kwargs):
        self.device = device
        self.seed = 0
        self.eager = model.to(device=device, dtype=dtype)
        self.optimized = optimize(copy.deepcopy(self.eager), *args, **kwargs)

    def check(self, scenario, **options):
        """Run scenario(model) on both twins from one seed and compare what follows.

        That is: the value returned, the gradients, the parameters and buffers, and
        the state of the random number generators. Returns the optimized twin's value.
        """
        self.seed += 1
        expected = self._observe(scenario, self.eager)
        actual = self._observe(scenario, self.optimized)
        for name in expected:
            where = f"check {self.seed}, {name}"
            assert_same(actual[name], expected[name], where, **options)
        return actual["result"]

    def step(self, shape, **options):
        """Compare one forward and backward pass on a fresh batch."""
        return self.check(lambda model: step(model, shape), **options)

    def change(self, edit):
        """Apply edit(model) to both twins from one seed."""
        self.seed += 1
        for model in (self.eager, self.optimized):
            torch.manual_seed(self.seed)
            edit(model)

    def _observe(self, scenario, model):
        torch.manual_seed(self.seed)
        return {
            "result": scenario(model),
            "grads": grads(model),
            "state_dict": {k: v.clone() for k, v in model.state_dict().items()},
            "rng": rng_state(self.device),
        }


class Tower(nn.Module):
    """Blocks whose activations dwarf their weights, for measuring memory; made for TALL."""

    def __init__(self, block=None, depth=6):
        super().__init__()
        self.blocks = nn.Sequential(*((block or Block)() for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x).square().mean()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))).tanh())


def step_peak(model, *inputs):
    """Of a warm step, of a model that returns its loss."""
    for _ in range(2):
        model(*inputs).backward()
        model.zero_grad()
    return peak_bytes(lambda: model(*inputs).backward(), inputs[0].device)
