"""A constant attention mask is dropped only where that changes nothing."""

import pytest
import torch
from compare import Lambda, assert_matches_eager, observe, step_names
from torch.nn import functional as F

import memopt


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
