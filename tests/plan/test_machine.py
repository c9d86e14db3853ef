import pytest
import torch
from networks import network
from planning import plan_of, priced_as
from torch import nn

import memopt
from memopt.plan.machine import Machine
from memopt.runtime.probe import machine_in_hand


@pytest.mark.parametrize(
    ("name", "teraflops"), [("T4", 65), ("a100", 312), ("rtx 4090", 165), ("L4", 121), ("3090", 71)]
)
def test_a_named_card_has_its_data_sheets_rate_in_half_precision(name, teraflops):
    assert Machine.named(name).card.peak_flops(2) == pytest.approx(teraflops * 1e12, rel=0.01)


@pytest.mark.parametrize("name", ["B200", "rtx", ""])
def test_a_name_that_is_not_one_card_lists_those_that_are(name):
    with pytest.raises(ValueError, match=r"A100, H100"):
        Machine.named(name)


def test_plans_are_priced_for_the_card():
    def seconds(name):
        with priced_as(name):
            model = memopt.optimize(network("residual", 1), (2048, 3, 64, 64), budget=1 << 40)
        return plan_of(model).schedule.seconds

    # Its step is bound by memory, of which the T4 moves a tenth as much.
    assert 8 < seconds("T4") / seconds("H100") < 14


@pytest.mark.gpu
def test_the_card_in_hand_is_priced_as_its_name_is(device):
    found = machine_in_hand(torch.device("cuda", 0), True, False, False)
    names = [name for name in ("H100 80GB HBM3", "H200") if found.card.name.endswith(name)]
    if not names:
        pytest.skip("this card has no entry")
    ours, named = found.roofline(), Machine.named(names[0][:4]).roofline()
    assert ours.bytes_per_second == pytest.approx(named.bytes_per_second, rel=0.01)
    assert ours.flops == pytest.approx(named.flops, rel=0.01)


@pytest.mark.parametrize(("kernels", "mib"), [("torch", 563), ("auto", 2)])
def test_a_cards_plan_counts_the_partial_sums_of_an_embeddings_gradient(kernels, mib):
    model, tokens = nn.Embedding(128256, 2048, dtype=torch.bfloat16, device="meta"), (1, 65536)
    report = memopt.profile(model, tokens, card="H100", budget="min", kernels=kernels)
    assert max(step.workspace for step in report.memopt.trace.steps) >> 20 == mib
