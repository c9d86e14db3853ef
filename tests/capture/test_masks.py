"""An attention mask is dropped, or made smaller, only where that changes nothing."""

import copy
import operator

import pytest
import torch
from compare import Lambda, assert_matches_eager, assert_planned, observe, step_names
from planning import runners
from torch.nn import functional as F

import memopt
from memopt.capture.masks import kernels as mask_kernels
from memopt.capture.masks import terms


@pytest.mark.parametrize("diagonal", [0, 1, 16])
def test_only_a_causal_or_empty_mask_is_dropped(device, kernels, diagonal):
    def attend(x):
        steps = torch.arange(16, device=x.device)
        mask = steps[:, None] + diagonal >= steps
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    ours = assert_matches_eager(
        Lambda(attend), torch.randn(2, 2, 16, 16, device=device), kernels=kernels
    )
    assert ("arange" in step_names(ours)) == (diagonal == 1)


@pytest.mark.parametrize(
    "hide",
    [
        lambda mask: mask[:, 1].zero_(),
        lambda mask: mask.data[:, 1].zero_(),
        lambda mask: torch._foreach_zero_([mask[:, 1]]),
    ],
    ids=["view", "data", "foreach"],
)
def test_a_mask_that_is_written_to_is_kept(device, hide):
    def attend(x):
        mask = torch.ones(16, 16, dtype=torch.bool, device=x.device)
        hide(mask)
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    assert_matches_eager(Lambda(attend), torch.randn(2, 2, 16, 16, device=device))


def test_a_diagonal_off_the_middle_is_no_segment(device):
    def attend(x):
        keys = torch.arange(20, device=x.device)
        queries = keys[:, None]
        mask = (queries - keys == 2) & (queries - keys < 5)
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)[:, :, 2:]

    assert_matches_eager(Lambda(attend), torch.randn(2, 2, 20, 16, device=device))


def test_a_mask_from_a_custom_operator_is_no_constant():
    current = torch.ones(16, 16, dtype=torch.bool)

    @torch.library.custom_op("memopt_tests::current_mask", mutates_args=())
    def mask(size: int) -> torch.Tensor:
        return current.clone()

    mask.register_fake(lambda size: torch.empty(size, size, dtype=torch.bool))
    model = Lambda(lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=mask(16)))
    x = torch.randn(2, 2, 16, 16)
    ours = assert_matches_eager(model, x)
    current[:, 1] = False
    torch.testing.assert_close(observe(ours, [x]), observe(model, [x]))


def test_nan_in_a_short_masked_row_stays_nan(device):
    def attend(x):
        mask = torch.ones(4, 4, dtype=torch.bool, device=x.device).tril()
        return F.scaled_dot_product_attention(
            x * x[:, :, :, :1], x.nan_to_num(), x.nan_to_num(), mask
        )

    x = torch.randn(1, 1, 4, 8, device=device)
    x[0, 0, 2, 0] = torch.nan
    got = memopt.optimize(Lambda(attend))(x)
    torch.testing.assert_close(got, attend(x), equal_nan=True)
    assert got[0, 0, 2].isnan().all()


def tiny(kind, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}
    quiet = {"attention_probs_dropout_prob": 0.0, "max_position_embeddings": 1024}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **quiet, **options)
    return transformers.AutoModel.from_config(config).train()


def batches(length, device):
    steps = torch.arange(length, device=device).expand(2, -1)
    ends = torch.tensor([[length], [length // 3]], device=device)
    return {
        "all ones": {"attention_mask": torch.ones_like(steps)},
        "right": {"attention_mask": (steps < ends).long()},
        "left": {"attention_mask": (steps >= length - ends).long()},
        "positions": {"position_ids": steps.clone()},
        "packed": {"position_ids": steps % ends},
    }


def trained(model, ids, keywords):
    torch.manual_seed(0)
    model.zero_grad()
    hidden = model(ids, **keywords).last_hidden_state
    hidden.cos().sum().backward()
    return hidden, [p.grad for p in model.parameters()]


def largest_tensor(runner):
    return max(storage.nbytes for op in runner.program.ops for storage in op.writes)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("llama", ["all ones", "right", "left", "all ones"]),
        ("llama", ["positions", "packed", "positions"]),
        ("bert", ["left", "all ones", "right"]),
    ],
)
def test_every_row_is_eagers_as_the_masks_form_changes(device, kind, names):
    length, eager = 512, tiny(kind).to(device)
    ours, ids = memopt.optimize(copy.deepcopy(eager)), torch.randint(32, (2, length), device=device)
    for name in names:
        keywords = batches(length, device)[name]
        results = [trained(model, ids, keywords) for model in (ours, eager)]
        torch.testing.assert_close(*results, rtol=1e-3, atol=2e-3)
    squares = [largest_tensor(each) >= length * length for each in runners(ours)]
    assert squares == [False, False]
    if kind == "llama" and device.type == "cpu":
        assert {op.args[1].shape[1] for op in attention_ops(ours)} == {1}  # heads of the keys
    assert_planned(ours)


def test_a_window_that_comes_to_hide_something_needs_no_square(device):
    eager = tiny("mistral", sliding_window=400).to(device)
    ours = memopt.optimize(copy.deepcopy(eager))
    for length in (390, 380, 450, 399):
        ids, keywords = torch.randint(32, (2, length), device=device), batches(length, device)
        results = [trained(model, ids, keywords["left"]) for model in (ours, eager)]
        torch.testing.assert_close(*results, rtol=1e-3, atol=2e-3)
    squares = [largest_tensor(each) >= 380 * 380 for each in runners(ours)]
    assert squares == [False, False]
    assert_planned(ours)


@pytest.mark.parametrize("compare", [operator.le, operator.lt, operator.eq, operator.ge])
def test_positions_are_judged_as_their_square_would_be(compare):
    draw = torch.Generator().manual_seed(0)
    for _ in range(300):
        keys, queries = (torch.randint(4, (2, 3), generator=draw).cumsum(1) for _ in range(2))
        rising = torch.arange(3) + keys
        for k, q in [(keys, queries), (keys, keys), (rising, rising), (rising, rising + 1)]:
            k, q = k[:, None, :], q[:, :, None]
            judged = terms._compared(compare, k, q)
            partly = terms.Hides.SOMETHING, terms.Hides.ALL_BUT_A_SPAN
            assert judged in (terms._whole(compare(k, q)), *partly)
    rising = torch.arange(3)
    expected = terms.Hides.THE_FUTURE if compare is operator.le else terms.Hides.ALL_BUT_A_SPAN
    assert terms._compared(compare, rising, rising[:, None]) is expected
    assert terms._compared(compare, rising.flip(0), rising[:, None]) is terms.Hides.SOMETHING


def test_dropout_keeps_the_kernel_that_eager_has(device):
    def attend(x):
        mask = torch.ones(32, 32, dtype=torch.bool, device=x.device).tril()
        return F.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.5)

    x = torch.randn(2, 2, 32, 16, device=device, dtype=torch.bfloat16)
    ours = memopt.optimize(Lambda(attend))
    results = [observe(model, [x]) for model in (ours, Lambda(attend))]
    torch.testing.assert_close(*results, rtol=0.05, atol=0.1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda source, repeated: source.mul_(2),
        lambda source, repeated: repeated[:, 1].zero_(),
    ],
    ids=["source", "repeated"],
)
def test_repeated_heads_that_are_written_to_stay_repeated(device, spoil):
    def attend(x):
        source = x[:, :2] + 1
        repeated = source[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape)
        spoil(source, repeated)
        return F.scaled_dot_product_attention(x, repeated, repeated, is_causal=True)

    assert_matches_eager(Lambda(attend), torch.randn(2, 4, 16, 16, device=device))


def test_grouped_heads_are_repeated_where_no_fused_kernel_takes_groups(device, monkeypatch):
    def attend(x):
        return F.scaled_dot_product_attention(x, x[:, :2] * 2, x[:, 2:], enable_gqa=True)

    monkeypatch.setattr(mask_kernels, "_takes_groups", lambda *_: False)  # as in float32 on CUDA
    monkeypatch.setattr(mask_kernels, "_outcome", mask_kernels._outcome.__wrapped__)
    ours = assert_matches_eager(Lambda(attend), torch.randn(2, 4, 32, 16, device=device))
    assert [op.args[1].shape[1] for op in attention_ops(ours)] == [4]


def attention_ops(model):
    ops = (op for runner in runners(model) for op in runner.program.ops)
    return [op for op in ops if "attention" in op.name and not op.backward]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["all ones", "right", "left", "packed"])
@pytest.mark.parametrize("window", [None, 200])
def test_half_precision_at_changing_lengths(device, name, window, autocast):
    """No square mask, no repeated heads, and no kernel that cuDNN would build for each length."""
    dtype = torch.float32 if autocast else torch.bfloat16
    eager = tiny("mistral", head_dim=64, sliding_window=window).to(device, dtype)
    ours = memopt.optimize(copy.deepcopy(eager))
    for length in (1000, 900, 777):
        ids, keywords = torch.randint(32, (2, length), device=device), batches(length, device)
        with torch.autocast(device.type, torch.bfloat16, autocast):
            got, expected = (trained(model, ids, keywords[name]) for model in (ours, eager))
        for a, b in zip([got[0], *got[1]], [expected[0], *expected[1]]):
            assert (a - b).float().norm() <= 0.03 * b.float().norm()
        torch.testing.assert_close(got[0], expected[0], rtol=0.05, atol=0.1)  # every row
    assert_planned(ours)
    assert all(largest_tensor(each) < 2 * 777 * 777 for each in runners(ours))
    ops = attention_ops(ours)
    assert ops and all("cudnn" not in op.name and op.args[1].shape[1] == 1 for op in ops)


@pytest.mark.filterwarnings("ignore::memopt.MemoptWarning")
def test_layers_after_a_graph_break_get_no_mask_that_eager_drops(device):
    model = memopt.optimize(tiny("llama").to(device))
    model.layers[0].register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    trained(model, torch.randint(32, (2, 96), device=device), batches(96, device)["all ones"])
    given = [view.shape[-2:] for each in runners(model) for view in each.program.inputs]
    assert attention_ops(model) and (96, 96) not in given
