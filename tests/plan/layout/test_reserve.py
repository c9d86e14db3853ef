import pytest
import torch

from memopt.plan.layout.reserve import Event, best_blocks, reserved

MIB = 1 << 20
# A small tensor that stays lands behind a large one, and splits the room that the next needs.
SIZES = [("a", 100), ("gradient", 4), ("a", -100), ("b", 150), ("b", -150), ("gradient", -4)]
EVENTS = [Event(owner, mib * MIB) for owner, mib in SIZES]
STARTS = {(): 270, (160,): 310, (20, 160): 180, (260,): 260}


@pytest.mark.parametrize(("blocks", "expected"), STARTS.items())
def test_a_small_block_keeps_gradients_out_of_the_large_one(blocks, expected):
    assert reserved(EVENTS, [mib * MIB for mib in blocks]) == expected * MIB


def test_blocks_suit_a_caller_who_drops_the_logits_and_one_who_keeps_them():
    logits, gradients = [Event("logits", 800 * MIB)], [Event(n, 9 * MIB) for n in range(50)]

    def freed(events):
        return [Event(owner, -nbytes) for owner, nbytes in events]

    kept = logits + gradients + freed(logits + gradients)
    dropped = logits + freed(logits) + gradients + freed(gradients)
    blocks, waste = best_blocks([[kept], [dropped]], 2000 * MIB)
    assert reserved(kept, blocks) - 1250 * MIB == waste < 64 * MIB
    assert reserved(dropped, blocks) - 800 * MIB < 64 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", STARTS)
def test_the_model_follows_the_real_allocator(device, blocks):
    def empty(nbytes):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        before = torch.cuda.memory_reserved()
        alive = {at: empty(mib * MIB) for at, mib in enumerate(blocks)}
        alive.clear()
        for owner, nbytes in EVENTS * 2:
            alive[owner] = empty(nbytes) if nbytes > 0 else None
        taken = torch.cuda.memory_reserved() - before
    del pool
    assert taken == reserved(EVENTS, [mib * MIB for mib in blocks])
