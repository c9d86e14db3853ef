import dataclasses

import pytest
import torch
from compare import Lambda, assert_planned

import memopt
from memopt.kernels import fused_loop


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter does the checking")
def test_the_suite_notices_an_access_out_of_bounds(monkeypatch):
    x, launch = torch.randn(10, 10), fused_loop.Writer

    def run():
        model = Lambda(lambda x: x.sin().sum(1))
        memopt.optimize(model, kernels="triton")(x)
        assert_planned(model)

    def one_row_too_many(loop):
        return launch(dataclasses.replace(loop, rows=tuple(n + 1 for n in loop.rows)))

    run()
    monkeypatch.setattr(fused_loop, "Writer", one_row_too_many)
    with pytest.raises(Exception, match="are in none of"):
        run()
