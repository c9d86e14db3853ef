"""How planning time grows with depth. It needs no GPU.

pytest bench/test_planning.py -s
"""

import time

import pytest

import memopt
from memopt.driver.examples import example_for
from memopt.driver.manager import Manager
from memopt.driver.options import Options
from memopt.driver.rehearsal import rehearse
from memopt.plan.layout.packing import Block, live_bound
from memopt.rewrite import rewrite


@pytest.mark.parametrize(
    ("dataset", "depth"),
    [("imagenet", 50), *(("cifar10", depth) for depth in (20, 110, 302, 1202))],
)
@pytest.mark.parametrize("budget", [0.25, "min"])
def test_planning(benchmark, dataset, depth, budget):
    model = memopt.resnet.build("resnet", dataset, depth)
    size = (64, 3, 224, 224) if dataset == "imagenet" else (128, 3, 32, 32)
    example = example_for(model, size, None, None)
    manager = Manager(Options(budget=budget))
    (site,) = rehearse(model, manager, example, None).sites

    started = time.process_time()
    rewrite(site.runner.graph.joint)
    rewritten = time.process_time()
    plan = benchmark.pedantic(lambda: site.compiled(manager.steps.plan_for(site)).plan, rounds=1)
    blocks = [Block(b.nbytes, ((b.tenants[0].start, b.tenants[-1].stop),)) for b in plan.buffers]
    benchmark.extra_info.update(
        rewrite_seconds=round(rewritten - started, 1),
        plan_seconds=round(time.process_time() - rewritten, 1),
        steps=len(plan.schedule.instructions),
        arena_over_live_bytes=round(plan.arena_bytes / live_bound(blocks), 3),
    )
    print(f"\nResNet-{depth} at {budget}: {benchmark.extra_info}")
    assert plan.peak_bytes <= 0.25 * plan.eager_peak_bytes
