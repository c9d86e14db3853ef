import collections

import pytest
import torch

from memopt.devices import host_copy


@pytest.mark.parametrize("count", [1, 5, (1 << 20) + 3])
def test_both_ways_copy_every_byte(count):
    host_copy._race.cache_clear()
    for _ in range(5):
        src, dst = torch.randn(count), torch.zeros(count + 1)
        assert torch.equal(host_copy.copy_in_parallel(dst[:-1], src), src) and dst[-1] == 0


def test_the_race_follows_the_faster_way_as_the_machine_changes(monkeypatch):
    now, used, costs = [0.0], collections.Counter(), {"wide": 1.0, "narrow": 3.0}
    monkeypatch.setattr(host_copy, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def way(name):
        def copy(dst, src):
            used[name] += 1
            now[0] += costs[name]

        return copy

    ways = way("wide"), way("narrow")
    race, x = host_copy.Race(*ways), torch.zeros(1)

    def share_of_wide():
        used.clear()
        for _ in range(5000):
            race(x, x)
        return used["wide"] / 5000

    assert share_of_wide() > 0.95
    costs["wide"] = 50.0
    race(x, x)
    assert min(race.paces, key=race.paces.get) is ways[0], "one hiccup changed the winner"
    costs["wide"] = 25.0
    assert share_of_wide() < 0.05
    costs["wide"] = 1.0
    assert share_of_wide() > 0.8
