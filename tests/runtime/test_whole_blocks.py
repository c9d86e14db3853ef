import pytest
import torch

import memopt
from memopt import compat
from memopt.runtime import whole_blocks


class Job:
    pass


@pytest.mark.parametrize(("words", "layers", "matters"), [(4096, 1, True), (512, 14, False)])
def test_one_large_gradient_leaves_gaps_where_as_many_bytes_in_small_ones_do_not(
    words, layers, matters
):
    linears = [torch.nn.Linear(128, 128) for _ in range(2 * layers)]
    model = torch.nn.Sequential(torch.nn.Embedding(words, 128), *linears)
    memopt.optimize(model, torch.zeros(4, dtype=torch.long))
    (plan,) = memopt.status(model).plans
    assert plan.largest_outside_bytes == model[0].weight.nbytes
    assert bool(whole_blocks.gap_bytes(plan, cap=7 * plan.outside_bytes)) == matters
    assert whole_blocks.gap_bytes(plan, cap=3 * plan.outside_bytes) == plan.outside_bytes // 2


@pytest.mark.gpu
def test_a_small_tensor_leaves_a_large_block_whole_until_the_last_job_ends(device):
    def kept_by_a_small_tensor():
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        torch.empty(512 << 20, dtype=torch.uint8, device=device)
        small = torch.empty(30 << 20, dtype=torch.uint8, device=device)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() - before - small.nbytes

    settings, jobs = compat.cuda.allocator_settings(), [Job(), Job()]
    for job in jobs:
        whole_blocks.keep_for(job)
    whole_blocks.release(jobs.pop())
    assert kept_by_a_small_tensor() <= 0
    jobs.clear()
    assert compat.cuda.allocator_settings() == settings and not whole_blocks.are_kept()


@pytest.mark.gpu
def test_the_cache_is_emptied_only_after_a_step_that_traded_blocks(device):
    whole_blocks.keep_for(job := Job())

    def cached_after(trades):
        whole_blocks.start_afresh(device)
        torch.empty(64 << 20, dtype=torch.uint8, device=device)
        if trades:
            torch.cuda.empty_cache()
        torch.empty(512 << 20, dtype=torch.uint8, device=device)
        before = torch.cuda.memory_reserved()
        whole_blocks.start_afresh(device)
        return torch.cuda.memory_reserved() == before

    assert [cached_after(each) for each in (False, True, False)] == [True, False, True]
    whole_blocks.release(job)
