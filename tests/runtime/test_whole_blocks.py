import pytest
import torch

from memopt import compat
from memopt.runtime import whole_blocks

pytestmark = pytest.mark.gpu


class Job:
    pass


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
