"""Frozen weights that bitsandbytes or torchao has quantised, or that are another subclass."""

import copy

import pytest
import torch
from driver.lengths import check_lengths, planned_ops, tokens
from driver.twins import assert_same, grads
from memory import peak_bytes
from torch import nn

import memopt

LENGTHS = (256, 200, 152)


class Adapted(nn.Module):
    """Residual blocks of frozen linear layers, each after a trained norm."""

    def __init__(self, linear, width=32, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.ups = nn.ModuleList(linear(width, 4 * width) for _ in range(depth))
        self.downs = nn.ModuleList(linear(4 * width, width) for _ in range(depth))

    def forward(self, x):
        for norm, up, down in zip(self.norms, self.ups, self.downs):
            x = x + down(nn.functional.gelu(up(norm(x))).tanh())
        return x.square().mean()


def rows(device, width=32, batch=4):
    def inputs_for(length):
        x = torch.randn(batch, length, width, device=device)
        x[0, length % 7, length % 5] = (
            100  # an outlier for 8-bit layers, in another column each time
        )
        return {"x": x}

    return inputs_for


def four_bit(**options):
    bnb = pytest.importorskip("bitsandbytes")
    return lambda *sizes: bnb.nn.Linear4bit(*sizes, quant_type="nf4", **options)


def eight_bit():
    bnb = pytest.importorskip("bitsandbytes")
    return lambda *sizes: bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=4.0)


def torchao(config):
    library = pytest.importorskip("torchao.quantization")

    def linear(*sizes):
        library.quantize_(layer := nn.Linear(*sizes), getattr(library, config)())
        return layer

    return linear


def recomputed(model):
    return {each.op.name for each in planned_ops(model) if each.recomputed}


def test_4_bit_layers(optimize, device):
    eager, model = (Adapted(four_bit()).to(device) for _ in range(2))
    check_lengths(eager, optimize(model), rows(device), LENGTHS, 0.65)
    assert "gemm_4bit" in recomputed(model)


def test_8_bit_layers_with_outliers(optimize, device):
    """In eval mode the CPU takes the GPU's path, which lists the outliers' columns."""
    eager, model = (Adapted(eight_bit()).to(device).eval() for _ in range(2))
    check_lengths(eager, optimize(model), rows(device), LENGTHS, 0.85, tolerance=2e-3)
    assert eager.ups[0].state.idx.numel() and "int8_linear" in recomputed(model)


def test_8_bit_layers_in_training_mode(optimize, device):
    eager, model = (Adapted(eight_bit()).to(device) for _ in range(2))
    check_lengths(eager, optimize(model), rows(device), LENGTHS[:1], 0.85, tolerance=2e-3)


@pytest.mark.parametrize(
    ("config", "lengths"),
    [("Int8WeightOnlyConfig", LENGTHS), ("Float8WeightOnlyConfig", LENGTHS[:1])],
)
def test_torchao_layers(optimize, device, config, lengths):
    eager, model = (Adapted(torchao(config)).to(device) for _ in range(2))
    check_lengths(eager, optimize(model), rows(device), lengths, 0.65)


def test_a_llama_with_qlora(optimize, device, tmp_path):
    pytest.importorskip("bitsandbytes")
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def load():
        torch.manual_seed(0)
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        base = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path, quantization_config=bits, device_map=device.type
        )
        adapters = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, adapters).train()

    check_lengths(load(), optimize(load()), tokens(device), [128], 0.7)


@pytest.mark.parametrize("kind", ["4-bit", "torchao"])
def test_dequantised_weights_are_not_saved(device, kind):
    """Not at the default budget either. With two rows, only weights take any memory."""
    linear = four_bit() if kind == "4-bit" else torchao("Int8WeightOnlyConfig")
    model = memopt.optimize(Adapted(linear, width=256).to(device))
    x, weight_bytes = torch.randn(2, 256, device=device), 4 * 256 * 1024
    model(x).backward()
    assert peak_bytes(lambda: model(x).backward(), device) < 2.5 * weight_bytes  # of six
    assert memopt.status(model).eager_calls == {}


def test_the_estimate_of_eager_saves_no_4_bit_weight_either(device):
    model = memopt.optimize(Adapted(four_bit(), width=256, depth=1).to(device), (2, 256))
    assert memopt.status(model).plans[0].eager_peak_bytes < 1.5 * (4 * 256 * 1024)  # of two


def test_4_bit_weights_that_are_stored_as_floats(optimize, device):
    """As FSDP needs them. Some then read as NaN, whose bits arithmetic would change."""

    def make():
        model = Adapted(four_bit(quant_storage=torch.bfloat16)).to(device)
        model.norms[0].requires_grad_(False)  # so that only recomputation reads the first weight
        return model

    eager, model = make(), make()
    assert model.ups[0].weight.isnan().any()
    check_lengths(eager, optimize(model), rows(device), LENGTHS[:1], 0.85)


def test_new_values_in_a_torchao_weight_are_used(optimize, device):
    eager, model = (Adapted(torchao("Int8WeightOnlyConfig"), depth=1).to(device) for _ in range(2))
    x = torch.randn(8, 32, device=device)
    optimize(model, x.shape)(x)
    for each in (eager, model):
        torch.manual_seed(1)
        each.ups[0].weight = torchao("Int8WeightOnlyConfig")(32, 128).to(device).weight
        each.downs[0].weight.scale.mul_(2)
        each(x).backward()
    assert_same(grads(model), grads(eager))


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return 2 * result if function in (nn.functional.linear, torch.addmm, torch.mm) else result


def test_a_weights_own_torch_function_applies_once(optimize, device):
    def linear(*sizes):
        layer = nn.Linear(*sizes, device=device)
        layer.weight = Doubling(layer.weight.data, requires_grad=False)
        return layer

    eager = Adapted(linear, depth=1).to(device)
    model, x = optimize(copy.deepcopy(eager)), torch.randn(8, 32, device=device)
    for each in (eager, model):
        each(x).backward()
    assert_same(grads(model), grads(eager))


def test_a_second_derivative_goes_through_4_bit_layers(device):
    eager, model = (Adapted(four_bit(), depth=1).to(device) for _ in range(2))
    x = torch.randn(8, 32, device=device)
    with pytest.warns(memopt.MemoptWarning, match="create_graph"):
        for each in (eager, memopt.optimize(model)):
            (slope,) = torch.autograd.grad(each(x), each.norms[0].weight, create_graph=True)
            slope.square().sum().backward()
    assert_same(grads(model), grads(eager))


class Doubled(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            return result * 2 if function is torch.nn.functional.linear else result


@pytest.mark.filterwarnings("ignore::memopt.MemoptWarning")
def test_a_trained_subclass_overrides_an_operator_once(device):
    layer, x = torch.nn.Linear(4, 4, device=device), torch.randn(3, 4, device=device)
    layer.weight = Doubled(layer.weight.detach())
    expected = layer(x)
    torch.testing.assert_close(memopt.optimize(layer)(x), expected)


@pytest.mark.parametrize("kind", ["8-bit", "torchao"])
def test_profile_predicts_and_measures_and_leaves_the_weights(device, kind):
    linear = eight_bit() if kind == "8-bit" else torchao("Int8WeightOnlyConfig")
    model, untouched = (Adapted(linear, width=64, depth=2).to(device).eval() for _ in range(2))
    x = torch.randn(1024, 64, device=device)
    report = memopt.profile(model, example_inputs=x, mode="training")
    for side in (report.eager, report.memopt):
        assert device.type == "cuda" or side.predicted_bytes == pytest.approx(
            side.allocated_bytes, rel=0.15
        )
    assert report.memopt.predicted_bytes < 0.8 * report.eager.predicted_bytes
    assert report.resident["parameters"] < 1.2 * 4 * (64 * 256)  # a byte for each weight
    assert memopt.profile(model, example_inputs=x, mode="training", measure=False).decisions
    assert torch.equal(model(x), untouched(x))
