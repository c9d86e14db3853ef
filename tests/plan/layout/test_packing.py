import math
import random
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memopt.plan.layout import skyline
from memopt.plan.layout.packing import Block, live_bound, pack

ALIGNMENT = 512
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def block(nbytes, *spans):
    return Block(nbytes, spans)


def steps(block):
    return {step for start, end in block.spans for step in range(start, end)}


def height(blocks, offsets):
    return max((o + b.nbytes for b, o in zip(blocks, offsets) if steps(b)), default=0)


def collisions(blocks, offsets):
    """The pairs of blocks that hold the same byte at the same step."""
    placed = [(i, steps(b), o, o + b.nbytes) for i, (b, o) in enumerate(zip(blocks, offsets))]
    return [
        (i, j)
        for (i, alive_i, low_i, high_i), (j, alive_j, low_j, high_j) in combinations(placed, 2)
        if max(low_i, low_j) < min(high_i, high_j) and alive_i & alive_j
    ]


def greedy_by_size(blocks):
    placed, offsets = [], []
    for new in sorted(blocks, key=lambda b: -b.nbytes):
        floors = sorted({0, *(o + b.nbytes for b, o in zip(placed, offsets))})
        placed.append(new)
        offsets.append(next(o for o in floors if not collisions(placed, [*offsets, o])))
    return height(placed, offsets)


def crowd(seed):
    """Blocks that fill 200 bytes at every step: too tight for the rules of thumb alone."""
    rng = random.Random(seed)
    blocks = []
    for step in range(30):
        room = 200 - sum(b.nbytes for b in blocks if step in steps(b))
        while room:
            blocks.append(block(min(room, rng.randint(5, 40)), (step, step + rng.randint(1, 12))))
            room -= blocks[-1].nbytes
    return blocks


def pair_up(times):
    times = sorted(times)
    return tuple(zip(times[::2], times[1::2]))


# Sizes far apart, so that some count as tiny; spans that may be empty, touch or be missing.
sizes = st.one_of(st.integers(0, 8), st.integers(1_000, 9_000), st.just(2**27))
spans = st.lists(st.integers(-3, 20), min_size=1, max_size=6).map(pair_up)
problems = st.lists(st.builds(Block, sizes.map(lambda n: n * ALIGNMENT), spans), max_size=30)


def test_the_checker_sees_a_collision():
    blocks = [block(4, (0, 2), (5, 7)), block(4, (6, 8)), block(4, (2, 5))]
    assert collisions(blocks, [0, 3, 0]) == [(0, 1)]
    assert collisions(blocks, [0, 4, 0]) == []


@seeded
@given(problems)
def test_live_bound_is_the_fullest_step(blocks):
    totals = [sum(b.nbytes for b in blocks if step in steps(b)) for step in range(-3, 20)]
    assert live_bound(blocks) == max(totals)


@seeded
@given(problems, st.sampled_from([0, 0.03]))
def test_blocks_never_collide_and_each_rests_on_another(blocks, effort):
    offsets = pack(blocks, effort=effort)
    assert len(offsets) == len(blocks)
    assert collisions(blocks, offsets) == []
    assert all(type(offset) is int and offset % ALIGNMENT == 0 for offset in offsets)
    assert set(offsets) <= {0, *(o + b.nbytes for b, o in zip(blocks, offsets) if b.nbytes)}


@seeded
@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=30))
def test_a_stack_of_saved_tensors_wastes_nothing(sizes):
    blocks = [block(nbytes, (depth, 100 - depth)) for depth, nbytes in enumerate(sizes)]
    assert height(blocks, pack(blocks, effort=0)) == sum(sizes)


@pytest.mark.parametrize(
    "blocks",
    [
        # Both large blocks take the floor, and the small ones between them cannot share a level.
        [block(3, (0, 1)), block(2, (0, 2)), block(2, (1, 3)), block(3, (2, 3))],
        # The same trap, where one block's second span closes the chain.
        [block(4, (0, 1), (5, 6)), block(3, (0, 2)), block(3, (1, 4)), block(4, (3, 5))],
    ],
)
def test_reaches_the_bound_where_greedy_by_size_does_not(blocks):
    offsets = pack(blocks)
    assert collisions(blocks, offsets) == []
    assert height(blocks, offsets) == live_bound(blocks) < greedy_by_size(blocks)


def test_a_block_fits_between_the_spans_of_another():
    assert pack([block(8, (0, 2), (4, 6)), block(8, (2, 4))]) == [0, 0]


def test_tiny_blocks_go_into_gaps():
    large = [block(1000, (0, 1)), block(1000, (0, 3)), block(1000, (2, 3))]
    blocks = large + [block(1, (1, 2))] * 5
    offsets = pack(blocks, effort=0)
    assert collisions(blocks, offsets) == []
    assert height(blocks, offsets) == 2000


def test_gives_up_on_a_bound_that_cannot_be_met():
    # Every pair meets, but never all three at once.
    blocks = [block(1, (0, 2)), block(1, (1, 3)), block(1, (0, 1), (2, 3))]
    assert live_bound(blocks) == 2
    assert sorted(pack(blocks, effort=0.05)) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(3))
def test_more_effort_packs_lower(seed):
    blocks = crowd(seed)
    packings = [pack(blocks, effort=effort) for effort in (0, 0.05, 0.3)]
    assert not any(collisions(blocks, offsets) for offsets in packings)
    quick, brief, longer = (height(blocks, offsets) for offsets in packings)
    assert quick >= brief >= longer
    assert quick > longer


def test_equal_problems_get_equal_offsets():
    searched = pack(crowd(0), effort=0.2)
    assert searched != pack(crowd(0), effort=0)
    assert searched == pack(crowd(0), effort=0.2)


def test_stops_at_a_height_that_is_good_enough(monkeypatch):
    blocks = crowd(0)
    quick = pack(blocks, effort=0)
    stack, calls = skyline.stack, []
    monkeypatch.setattr(skyline, "stack", lambda *args: calls.append(args) or stack(*args))
    assert pack(blocks, good_enough=height(blocks, quick)) == quick
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("nbytes", "spans", "message"),
    [
        (-1, ((0, 1),), "negative size"),
        (1, ((2, 1),), "sorted and disjoint"),
        (1, ((0, 3), (2, 4)), "sorted and disjoint"),
    ],
)
def test_rejects_a_malformed_block(nbytes, spans, message):
    with pytest.raises(ValueError, match=message):
        Block(nbytes, spans)


@pytest.mark.parametrize("effort", [-1, math.inf, math.nan])
def test_rejects_an_effort_that_bounds_nothing(effort):
    with pytest.raises(ValueError, match="effort"):
        pack([], effort=effort)
