"""Sizes that change at every step: eager's numbers, from a few captures, plans and kernels."""

import contextlib
import copy
import gc
import logging
import random
import sys
import tracemalloc
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
from driver.twins import MLP, TALL, ConvNet, Tower, batch, loss_of, step, step_peak
from memory import peak_bytes
from planning import runners
from torch import nn
from torch._dynamo import graph_break
from torch.nn import functional as F

import memopt
from memopt.driver import limit
from memopt.driver.runner import Runner
from memopt.kernels import launch


@pytest.fixture
def work(monkeypatch):
    """Counts the parts of set-up, as the logger tells of them."""
    counts, handler = Counter(), logging.Handler()
    names = {"tracing its": "captures", "fusing": "programs", "searching": "searches"}
    handler.emit = lambda record: counts.update(
        name for start, name in names.items() if record.getMessage().startswith(start)
    )
    logger = logging.getLogger("memopt")
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    yield counts
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def binaries(monkeypatch):
    """The machine code that the launches need. The interpreter would compile none."""
    run, needed = launch.run, set()

    def noting(each, *tensors):
        needed.add(launch._variant(each, ()))
        run(each, *tensors)

    monkeypatch.setattr(launch, "run", noting)
    return lambda: len(needed) + len(launch._loaded)


def resnet():
    models = pytest.importorskip("torchvision.models.resnet")
    model = models.ResNet(models.BasicBlock, [1, 1, 1, 1], num_classes=5)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 5)
    return model, [(2, 5), (17, 36), (17, 44)], images


def vit():
    timm = pytest.importorskip("timm.models")
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model = timm.VisionTransformer(**sizes, dynamic_img_size=True, dynamic_img_pad=True)
    return model, [(2, 5), (17, 26), (17, 30)], images


def images(model, count, height, width):
    return model(batch(model, (count, 3, height, width)))


def padded(model, rows, length):
    ids = torch.randint(3, 64, (rows, length), device=model.device)
    ends = torch.randint(2, length + 1, (rows, 1), device=model.device)
    mask = torch.arange(length, device=model.device) < ends
    return ids, mask.long(), ids.masked_fill(~mask, -100)


def llama():
    transformers = pytest.importorskip("transformers")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, **heads, use_cache=False)

    def call(model, rows, length):
        ids, mask, labels = padded(model, rows, length)
        return model(ids, attention_mask=mask, labels=labels).loss

    return transformers.LlamaForCausalLM(config), [(2, 5), (17, 40)], call


def encoder_decoder():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(64, 16), nn.Linear(16, 64)
            self.body = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

        def forward(self, source, target):
            mask = target.new_ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1)
            options = {"tgt_mask": mask, "tgt_is_causal": True}
            hidden = self.body(self.embed(source), self.embed(target), **options)
            return F.cross_entropy(self.head(hidden[:, :-1]).transpose(1, 2), target[:, 1:])

    def call(model, rows, *lengths):
        device = model.head.weight.device
        return model(*(torch.randint(64, (rows, length), device=device) for length in lengths))

    return Translator(), [(2, 5), (5, 30), (5, 24)], call


def graph_network():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 8) for _ in range(3))
            self.norm = nn.BatchNorm1d(8)

        def forward(self, x, edges):
            for layer in self.layers:
                messages = layer(torch.cat([x[edges[0]], x[edges[1]]], 1)).relu()
                x = F.dropout(x + torch.zeros_like(x).index_add(0, edges[1], messages), 0.1)
            return self.norm(x)

    def call(model, nodes, edges):
        x = batch(model, (nodes, 8))
        return model(x, torch.randint(nodes, (2, edges), device=x.device))

    return Network(), [(9, 60), (10, 200)], call


def two_largest(ranges):
    return [[high + 1 for _, high in ranges], [high for _, high in ranges]]


def random_sizes(ranges, count):
    draw = random.Random(0)
    return [[draw.randint(*each) for each in ranges] for _ in range(count)]


def trains_at(twins, call, sizes, **options):
    def scenario(model):
        model.zero_grad()
        loss_of(output := call(model, *sizes)).backward()
        return output

    twins.check(scenario, **options)


@pytest.mark.parametrize("make", [resnet, vit, llama, encoder_decoder, graph_network])
def test_random_sizes(pair, work, binaries, make):
    model, ranges, call = make()
    twins = pair(model)
    for sizes in two_largest(ranges):
        trains_at(twins, call, sizes, tolerance=tolerance(twins))
    before, compiled = work.copy(), binaries()
    for sizes in random_sizes(ranges, 8):
        trains_at(twins, call, sizes, tolerance=tolerance(twins))
    assert work["captures"] <= 2
    assert (work, binaries()) == (before, compiled)


def tolerance(twins):
    """Hugging Face's norms and losses compute in float32."""
    return 2e-3 if twins.device.type == "cuda" else 1e-5


def small_convnet():
    return ConvNet(), [(2, 5), (6, 10), (6, 12)], images


@pytest.mark.settings(dtype="float32", kernels="triton")
@pytest.mark.parametrize("make", [small_convnet, graph_network])
def test_random_sizes_need_no_new_kernel(pair, binaries, make):
    model, ranges, call = make()
    twins, counts = pair(model), []
    for sizes in (*two_largest(ranges), *random_sizes(ranges, 3)):
        trains_at(twins, call, sizes, tolerance=2e-3)
        counts.append(binaries())
    assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize("sharing", ["packed", "module_type", "none"])
def test_larger_sizes_are_never_captured_again(pair, work, sharing):
    twins = pair(MLP(), sharing=sharing)
    for rows in (5, 6, 7, 50, 3, 4000, 9):
        twins.step((rows, 6))
    assert work["captures"] == 2


def test_padded_tokens_are_captured_and_planned_once(pair, work):
    model, _, call = llama()
    twins = pair(model)
    for length in (45, 38, 20, 33):
        trains_at(twins, call, (3, length), tolerance=tolerance(twins))
    assert work == {"captures": 1, "programs": 1, "searches": 1}


def test_a_recurring_size_earns_a_fixed_plan_and_the_first_keeps_its_own(pair, work):
    twins = pair(MLP())
    for rows in (9, 8, *[7] * 12, 9, 6):
        twins.step((rows, 6))
    assert sorted(each.program.symbolic for each in runners(twins.optimized)) == [0, 0, 1]
    assert (work["captures"], work["programs"]) == (2, 3)
    for rows, is_open in ((9, False), (7, False), (6, True)):
        with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
            twins.step((rows, 6))
        assert run.call_args.args[0].program.symbolic == is_open


@pytest.mark.may_fall_back
def test_sizes_of_0_and_1_and_sizes_that_disagree(pair):
    class Sum(MLP):
        def forward(self, x, y):
            return super().forward(x) + y

    def scenario(model):
        try:
            loss_of(output := model(batch(model, (a, 6)), batch(model, (b, 6)))).backward()
        except RuntimeError as error:
            return str(error)
        return output

    twins, outcomes = pair(Sum()), []
    for a, b in [(5, 5), (7, 7), (1, 1), (0, 0), (4, 1), (1, 4), (4, 3), (0, 2), (3, 3)]:  # noqa: B007
        outcomes.append(twins.check(scenario))
    assert [isinstance(each, str) for each in outcomes] == [False] * 6 + [True, True, False]
    assert memopt.status(twins.optimized).planned_calls >= 6


def test_backwards_of_several_sizes_in_any_order_and_twice(pair):
    def scenario(model):
        losses = [loss_of(model(batch(model, (rows, 6)))) for rows in (9, 8, 5, 7)]
        for index in (2, 1, 3, 2):
            losses[index].backward(retain_graph=True)
        sum(losses).backward()

    pair(MLP()).check(scenario)


@pytest.mark.may_fall_back
def test_second_derivatives(pair):
    def scenario(model):
        for rows in (9, 8, 5):
            x = batch(model, (rows, 6)).requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()

    pair(MLP()).check(scenario)


def test_a_window_that_starts_to_hide_keys_at_some_length(pair):
    class Windowed(nn.Linear):
        def forward(self, x):
            x, at = super().forward(x), torch.arange(x.shape[2], device=x.device)
            mask = (at <= at[:, None]) & (at > at[:, None] - 24)
            return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    twins = pair(Windowed(8, 8))
    for length in (20, 18, 24, 25, 40, 17):
        twins.step((2, 2, length, 8))


def test_the_backend_of_torch_compile(device, work):
    model = MLP().to(device).double()
    compiled = torch.compile(model, backend="memopt", dynamic=True)
    for rows in (9, 8, 5, 7):
        x = batch(model, (rows, 6))
        ours, theirs = (
            torch.autograd.grad(loss_of(m(x)), model.parameters()) for m in (compiled, model)
        )
        torch.testing.assert_close(ours, theirs)
    assert work["captures"] == 1
    assert work["programs"] <= 2


ROWS = (3000, 2500, 1000, 3300, 8000, 5000)


@pytest.mark.settings(dtype="float32")
@pytest.mark.parametrize("budget", [0.4, 10 << 20], ids=["a fraction", "bytes"])
def test_a_budget_holds_at_every_size(optimize, device, budget):
    model = Tower().to(device)
    ours, largest = optimize(copy.deepcopy(model), budget=budget), 0
    for rows in ROWS:
        x = batch(model, (rows, 16))
        largest = max(largest, step_peak(model, x))
        assert step_peak(ours, x) <= 1.03 * (budget * largest if budget < 1 else budget), rows


@pytest.mark.gpu
@pytest.mark.parametrize("order", [sorted, list, reversed], ids=["rising", "mixed", "reversed"])
def test_reserved_memory_follows_the_largest_step(optimize, device, order):
    layers = (m for _ in range(6) for m in (nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)))
    model = optimize(nn.Sequential(*layers).to(device), budget=None)
    model(batch(model, (61_000, 512))).sum().backward()  # as in an earlier epoch
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    for rows in order(random.Random(0).sample(range(20_000, 60_000), 30)):
        model(batch(model, (rows, 512))).sum().backward()
    allowed = 1.1 * torch.cuda.max_memory_allocated() + (256 << 20)
    assert torch.cuda.max_memory_reserved() - before <= allowed


@pytest.mark.gpu
def test_offload_at_several_sizes(pair):
    twins = pair(Tower(), offload=True)
    for rows in (400_000, 390_000, 200_001, 450_000):
        twins.step((rows, 16), tolerance=2e-3)


@pytest.mark.settings(dtype="float32")
def test_inference_in_slices(optimize, device, work):
    model = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16)).to(device)
    ours, largest = optimize(copy.deepcopy(model)), 0
    with torch.no_grad():
        for rows in (4000, 3999, 3001, 3500, 2048, 2, 17):
            x = batch(model, (rows, 16))
            torch.testing.assert_close(ours(x), model(x), rtol=1e-4, atol=1e-5)
            peaks = [peak_bytes(lambda m=m, x=x: m(x), device) for m in (ours, model)]
            largest = max(largest, peaks[1])  # a smaller batch has the same tiles, but fewer
            assert peaks[0] < 0.3 * largest and (rows < 1000 or peaks[0] < 0.4 * peaks[1]), rows
    assert work["captures"] == 2


def test_a_size_beyond_the_budget_warns_once_and_is_named(optimize, device):
    model = Tower().to(device)
    ours = optimize(copy.deepcopy(model), budget=2 << 20)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (300, 400, 9000, 8000, 350):
            ours(batch(model, (rows, 16))).backward()
    (warning,) = (str(each.message) for each in caught if each.category is memopt.MemoptWarning)
    assert "(9000, 16)" in warning
    x = batch(model, (8500, 16))
    assert step_peak(ours, x) < 0.4 * step_peak(model, x)


def test_a_part_with_fixed_sizes_keeps_its_plan(pair, work):
    class Detector(MLP):
        def forward(self, x, boxes):
            features = super().forward(x).mean(0)
            graph_break()
            return (features[:4] - boxes).abs()

    twins = pair(Detector())
    for count in range(45, 5, -1):
        trains_at(twins, lambda m, n: m(batch(m, (64, 6)), batch(m, (n, 4))), [count])
    backbones = [each for each in runners(twins.optimized) if each.program.parameters]
    assert [each.program.symbolic for each in backbones] == [False]
    assert work["programs"] == 3


class Matcher(MLP):
    """Its bookkeeping loops over boxes, so no symbol could stand for their number."""

    def forward(self, x, boxes):
        weight = self.match(boxes)
        return super().forward(x) * weight

    def match(self, boxes):
        graph_break()
        return total_area(boxes)


def total_area(boxes):
    return sum(box.prod() for box in boxes)


def test_small_bookkeeping_is_neither_planned_nor_traced_again(pair, work):
    twins = pair(Matcher())
    for count in range(2, 40):
        trains_at(twins, lambda m, n: m(batch(m, (512, 6)), batch(m, (n, 4))), [count])
        if count == 8:
            before = work.copy()
    assert work == before
    assert all(each.program.tangents for each in runners(twins.optimized))


@pytest.mark.may_fall_back
def test_bookkeeping_that_starts_to_call_a_layer_is_traced_again(pair):
    class Late(MLP):
        def forward(self, x, late):
            for _ in range(2):
                graph_break()
                shift = self.shift(x, late)
            return super().forward(x + shift)

        def shift(self, x, late):
            return self.last(self.first(x)) if late else x[:1] * 2

    twins = pair(Late())
    for late in (False, False, True, True, True):
        trains_at(twins, lambda m, late: m(batch(m, (512, 6)), late), [late])
    assert sum(len(each.program.parameters) == 4 for each in runners(twins.optimized)) == 1


@pytest.mark.may_fall_back
def test_a_part_at_the_limit_leaves_the_others_planned(optimize, device, monkeypatch):
    class Scaled(Tower):
        def forward(self, x, scale):
            graph_break()
            return super().forward(x) * scale

    monkeypatch.setattr(limit, "VARIANT_LIMIT", 3)
    model, x = Scaled().to(device), torch.randn(TALL, device=device)
    ours = optimize(copy.deepcopy(model))
    for scale in range(2, 8):
        ours(x, scale / 3).backward()
    assert step_peak(ours, x, 0.1) < 0.5 * step_peak(model, x, 0.1)


def test_the_hosts_memory_is_bounded(optimize, device):
    model = optimize(nn.Sequential(nn.Linear(2, 2), nn.Tanh()).to(device), kernels="torch")

    def held_after(sizes):
        for rows in sizes:
            step(model, (rows, 2))
        gc.collect()
        sys._clear_type_cache()  # it holds thousands of names that C code has looked up
        return tracemalloc.get_traced_memory()[0]

    held_after([3000, 2999])
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        tracemalloc.start()
        before = held_after(range(300, 600))  # the caches fill
        assert held_after(range(600, 1400)) - before < 800 * 48  # less than a tuple for each
