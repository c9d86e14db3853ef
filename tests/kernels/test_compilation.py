"""Every kernel compiles for sm_80 and sm_90: with no GPU, in a process without the interpreter."""

import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import torch
from compare import Lambda
from planning import plan_of, priced_as
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.ir import Form
from memopt.kernels import attention, fingerprint, launch, product_tiling
from memopt.kernels.depthwise import Convolve, Depthwise, Image, WeightGradient
from memopt.kernels.fold import Fold
from memopt.kernels.loop import MAX_ROW
from memopt.kernels.loop_batch import LoopBatch
from memopt.kernels.primitives import PRIMITIVES
from memopt.kernels.short_attention import ShortAttention, ShortAttentionBackward
from memopt.plan.machine import Machine


def everything(conv, norm, layer_norm, head, x, target):
    y = F.max_pool2d(F.silu(norm(conv(x))), 3, 2, 1)
    y = F.avg_pool2d(torch.cat([y, y.tanh(), F.elu(y)], 1), 2).permute(0, 2, 3, 1)
    y = layer_norm(F.gelu(F.dropout(y)) + F.softplus(y)).softmax(-1)
    y = y.sin().erf().abs().sqrt().log().clamp(-1, 1) / F.hardswish(y)
    y = y.masked_fill(
        torch.logical_or(y == 0, torch.logical_and(y >= 1, (y != 2).logical_not())), -0.0
    )
    return F.cross_entropy(head(y.mean((1, 2))[target]).float(), target)


def compile_all():
    parts = (
        nn.Conv2d(8, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.LayerNorm(48),
        nn.Linear(48, 5000),
    )
    inputs = torch.zeros(32, 8, 32, 32, dtype=torch.bfloat16), torch.zeros(32, dtype=torch.int64)
    model = memopt.optimize(Lambda(everything, *parts).bfloat16(), example_inputs=inputs)
    compile_plan(memopt.status(model).plans[-1], 80)
    model(torch.zeros(24, 8, 28, 36, dtype=torch.bfloat16), torch.zeros(24, dtype=torch.int64))
    compile_plan(memopt.status(model).plans[-1], 90)  # with symbolic sizes


def compile_plan(plan, architecture):
    assert plan.schedule.program.symbolic == (architecture == 90)
    ops = [step.op for step in plan.schedule.instructions]
    kernels = [op.kind.run(op)[0] for op in ops if op.form in (Form.LOOP, Form.KERNEL)]
    used = {
        value.op for kernel in kernels if hasattr(kernel, "loop") for value in kernel.loop.values
    }
    assert used >= {*PRIMITIVES, "sum", "max"}, {*PRIMITIVES} - used
    families = {"FusedLoop", "Concatenate", "MaxPool", "MaxPoolBackward", "LogSumExp"}
    families |= {"PackBits", "UnpackBits", "SumRows"}
    assert {type(kernel).__name__ for kernel in kernels} == families
    for each in (*(kernel.launch() for kernel in kernels), fingerprint.launch(3, 5)):
        assert launch.compile_for(each, architecture).asm["cubin"]
    bodies = (attention.Attention, 3), (attention.AttentionBackward, 4)
    for body, operands in bodies * (architecture == 90):  # they take seconds
        sizes = 2, (4, 2), (300, 300), (64, 64), (76800, 64, 256) * operands
        each = body(*sizes, 0.125, True, torch.bfloat16).launch()
        assert "wgmma" in launch.compile_for(each, architecture).asm["ptx"]


def fit_the_widest_norm_in_a_consumer_card():
    x = torch.empty(4096, MAX_ROW, requires_grad=True)
    model = Lambda(lambda norm, x: x + norm(x), nn.LayerNorm(MAX_ROW))
    plan = memopt.status(memopt.optimize(model, example_inputs=x)).plans[-1]
    ops = (step.op for step in plan.schedule.instructions)
    (op,) = (op for op in ops if any(each.splits for each in op.nest.statements))
    assert launch.compile_for(op.kind.run(op)[0].launch(), 86).metadata.shared <= 99 << 10


def keep_wide_accesses_in_a_batch():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    with torch.autocast("cpu", torch.bfloat16):
        memopt.optimize(model, (512, 64), budget=1.0)
    ops = (step.op for step in memopt.status(model).plans[-1].schedule.instructions)
    casts = LoopBatch(tuple(op.kind.run(op)[0] for op in ops if op.name == "to_copy")[:3])
    text = launch.compile_for(casts.launch(), 90).asm["ptx"]
    assert "ld.global.v4" in text and "st.global.v4" in text and ".local" not in text


def fit_every_walk_of_a_product_in_shared_memory():
    from torchvision.models.resnet import Bottleneck

    model = nn.Sequential(Bottleneck(256, 64), nn.Conv2d(256, 512, 1), Bottleneck(512, 128))
    model += nn.Sequential(nn.Conv2d(512, 64, 1), nn.BatchNorm2d(64))
    model = model.to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.empty(64, 56, 56, 256, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    with priced_as("H100"), mock.patch.object(Machine, "fuses_products", True):
        plan = plan_of(memopt.optimize(model, example_inputs=x, budget="9GiB"))
    ops = (step.op for step in plan.schedule.instructions if step.op.nest.products)
    kernels = {product_tiling.choose((k := op.kind.run(op)[0]).loop).walk: k for op in ops}
    assert kernels.keys() == set(product_tiling.Walk)
    for kernel in kernels.values():
        compiled, blocks = (
            launch.compile_for(kernel.launch(), 90),
            product_tiling.choose(kernel.loop),
        )
        assert "wgmma" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= product_tiling.shared_bytes(kernel.loop, blocks)


def carry_every_value_of_a_depthwise_kernel():
    """A variable that the compiler fails to carry round a loop stays zero, but only on a GPU."""
    image = Image((128, 96, 56, 56), (56 * 56 * 96, 1, 56 * 96, 96))
    of = Depthwise(image, image, 3, 1, torch.bfloat16)
    for kernel in (Convolve(of), WeightGradient(of, 8)):
        text = launch.compile_for(kernel.launch(), 90).asm["ptx"]
        products = re.findall(r"fma\.rn\.f32\s+%\w+, (\S+), (\S+),", text)
        assert products and all(factor.startswith("%") for pair in products for factor in pair)
        assert "ld.global.b32" in text and "ld.global.b16" not in text and ".shared" not in text


def keep_two_programs_of_short_attention_on_a_multiprocessor():
    shape, strides = (2, 2, 257, 64), ((128, 64, 256),) * 8
    forward = ShortAttention(shape, 257, strides[:4], 0.125, torch.bfloat16)
    for kernel in (forward, ShortAttentionBackward(shape, 257, strides, 0.125, torch.bfloat16)):
        compiled = launch.compile_for(kernel.launch(), 90)
        assert "wgmma" in compiled.asm["ptx"] and compiled.metadata.shared <= 113 << 10


def store_a_fold_in_wide_accesses():
    shapes = (8, 3, 224, 224), (150528, 1, 672, 3), (8, 16, 115, 115)
    kernel = Fold(*shapes, (2, 2), (3, 3), (torch.float32, torch.bfloat16))
    assert "st.global.v4" in launch.compile_for(kernel.launch(), 80).asm["ptx"]


def test_kernels_compile():
    tests = pathlib.Path(__file__).parents[1]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(tests), str(tests.parent)])
    command = [sys.executable, __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_smaller_batch_and_another_width_reuse_the_compiled_kernels():
    def functions(batch, width):
        model = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU())
        x = torch.zeros(batch, width, 56, 56).contiguous(memory_format=torch.channels_last)
        plan = memopt.status(memopt.optimize(model, example_inputs=x.requires_grad_())).plans[0]
        loops = [step.op for step in plan.schedule.instructions if step.op.form is Form.LOOP]
        return {op.kind.run(op)[0].launch().function for op in loops}

    assert functions(32, 128) == functions(23, 128)
    assert len(functions(32, 128) - functions(32, 256)) <= 2  # those that combine the partials


if __name__ == "__main__":
    compile_all()
    fit_the_widest_norm_in_a_consumer_card()
    fit_every_walk_of_a_product_in_shared_memory()
    keep_wide_accesses_in_a_batch()
    carry_every_value_of_a_depthwise_kernel()
    keep_two_programs_of_short_attention_on_a_multiprocessor()
    store_a_fold_in_wide_accesses()
