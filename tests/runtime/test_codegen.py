import ast

from planning import plan_of
from torch import nn

import memopt
from memopt.runtime.codegen import source


def test_a_plans_source_can_be_read():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    plan = plan_of(memopt.optimize(model, (4, 8)))
    functions = [node.name for node in ast.parse(source(plan)).body]
    assert functions == ["forward", "backward"]
    assert source(plan).count("addmm_") == 2 and "# 'gelu' in '1'" in source(plan)
    assert "tl.exp2" in source(plan, kernels=True)
