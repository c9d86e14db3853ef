"""`copy_`: values, checks, staging, and ordering on streams."""

import concurrent.futures
import itertools
import random

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from memopt.devices import addresses, copy_, routes, staging

gpu = pytest.mark.gpu
ROUTES = [("cpu", "cpu")] + [
    pytest.param(*route, marks=gpu)
    for route in [
        ("pageable", "cuda"),
        ("pinned", "cuda"),
        ("cuda", "pageable"),
        ("cuda", "pinned"),
        ("cuda", "cuda"),
    ]
]


def place(tensor, where):
    if where == "pinned":
        return tensor.pin_memory()
    return tensor.to("cpu" if where == "pageable" else where, copy=True)


@pytest.fixture
def kernels_at_any_size(monkeypatch):
    for limit in (
        "MIN_LOCAL_ELEMENTS",
        "MIN_DIRECT_BYTES",
        "MIN_STAGED_BYTES",
        "MIN_STAGING_THREADS",
    ):
        monkeypatch.setattr(routes, limit, 0)
    monkeypatch.setattr(routes, "choose", routes.choose.__wrapped__)


@pytest.fixture
def small_slots(monkeypatch):
    monkeypatch.setattr(staging, "SLOT_BYTES", 4096)
    monkeypatch.setattr(staging, "_idle", staging.collections.defaultdict(list))


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_values_equal_torchs(source, target, non_blocking, kernels_at_any_size, small_slots):
    dtypes = [
        (torch.float32, torch.float32),
        (torch.uint8, torch.float32),
        (torch.float64, torch.bfloat16),
        (torch.complex64, torch.complex128),
    ]
    views = [(lambda x: x, lambda x: x), (lambda x: x, torch.t), (lambda x: x[:, ::2],) * 2]
    for (from_dtype, to_dtype), (dst_view, src_view) in itertools.product(dtypes, views):
        src = (torch.rand(96, 96, dtype=torch.float64) * 200).to(from_dtype)
        expected = torch.ones(96, 96, dtype=to_dtype)
        dst = place(expected, target)
        dst_view(expected).copy_(src_view(src))
        view = dst_view(dst)
        assert copy_(view, src_view(place(src, source)), non_blocking=non_blocking) is view
        if non_blocking and source != "cpu":
            torch.cuda.synchronize()
        assert torch.equal(dst.cpu(), expected)


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_images_arrive_normalised(source, target, small_slots):
    pixels = torch.randint(256, (4, 32, 48, 3), dtype=torch.uint8)
    mean, std = torch.tensor([120.0, 115.0, 100.0]), torch.tensor([58.0, 57.0, 59.0])
    expected = ((pixels - mean) / std).permute(0, 3, 1, 2)
    src = place(pixels, source).permute(0, 3, 1, 2)
    forms = [
        lambda x: x,
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        lambda x: place(x.view(3, 1, 1), target),
    ]
    for form in forms:
        dst = place(torch.zeros(4, 3, 32, 48), target)
        copy_(dst, src, scale=form(1 / std), shift=form(-mean / std))
        torch.testing.assert_close(dst.cpu(), expected)


@pytest.mark.parametrize(
    ("scale", "shift"), [(0.5, None), (None, -2), (2, [1.0, 2.0, 3.0]), ([1, 2, 3], 0.25)]
)
def test_numbers_and_channels_mix(device, scale, shift):
    src = torch.randint(100, (5, 3))
    expected = src * torch.tensor(scale or 1) + torch.tensor(shift or 0)
    dst = copy_(torch.zeros(5, 3, device=device), src, scale=scale, shift=shift)
    assert torch.equal(dst.cpu(), expected.float())


def test_wide_integers_keep_their_precision(device):
    src = torch.tensor([2**24 + 1], dtype=torch.int32)
    assert copy_(torch.zeros_like(src, device=device), src, shift=2).item() == 2**24 + 3


def test_broadcast_and_empty(device):
    assert copy_(torch.zeros(2, 3, device=device), torch.arange(3)).tolist() == [[0, 1, 2]] * 2
    empty = torch.empty(0, 3, 4, device=device)
    assert copy_(empty, torch.empty(0, 3, 4), scale=[1, 2, 3]) is empty


def test_autograd_sees_the_copy(device, kernels_at_any_size):
    src = torch.randn(4, 3, requires_grad=True)
    dst = torch.empty(4, 3, dtype=torch.float64, device=device)
    copy_(dst, src, scale=[1, 2, 3]).sum().backward()
    assert src.grad.tolist() == [[1, 2, 3]] * 4

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(3), torch.ones(3))
        result = copy_(torch.empty(3, device=device), dual, scale=2)
        assert forward_ad.unpack_dual(result).tangent.tolist() == [2, 2, 2]


def test_overwriting_a_saved_tensor_is_noticed(device, kernels_at_any_size):
    saved = torch.randn(8, device=device)
    loss = (torch.randn(8, device=device, requires_grad=True) * saved).sum()
    copy_(saved, torch.ones(8, dtype=torch.uint8, device=device))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_traces_without_a_break(device):
    def normalise(x):
        return copy_(torch.empty(x.shape, device=device), x, scale=[1.0, 2.0, 3.0], shift=1)

    x = torch.randint(256, (2, 3, 4), dtype=torch.uint8)
    assert torch.equal(torch.compile(normalise, backend="eager", fullgraph=True)(x), normalise(x))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (lambda x: (x, torch.ones(6, 4), {}), ValueError, r"shape \(6, 4\) into shape \(4, 6\)"),
        (lambda x: (x, np.ones((4, 6)), {}), TypeError, "two tensors"),
        (lambda x: (x[1:], x[:-1], {}), ValueError, "src and dst overlap"),
        (lambda x: (x[:, :4], x[:, :4].t(), {}), ValueError, "src and dst overlap"),
        (lambda x: (x, x + 1, {"scale": x[0]}), ValueError, "scale and dst overlap"),
        (lambda x: (x[0].expand(4, 6), x + 1, {}), ValueError, "overlaps itself"),
        (lambda x: (x.as_strided((2, 2), (5, 5)), x[2:, :2] + 1, {}), ValueError, "itself"),
        (lambda x: (x, x + 1, {"shift": [1, 2, 3]}), ValueError, r"shift has shape \(3,\)"),
        (lambda x: (x, x + 1, {"scale": "2"}), TypeError, "scale must be a number"),
    ],
)
def test_bad_input_writes_nothing(device, arguments, error, cause):
    x = torch.randn(4, 6, device=device)
    before = x.clone()
    dst, src, options = arguments(x)
    with pytest.raises(error, match=cause):
        copy_(dst, src, **options)
    assert torch.equal(x, before)


@gpu
def test_small_copies_between_devices_are_checked_too():
    host, src = torch.zeros(4, 6), torch.ones(4, 6, device="cuda")
    with pytest.raises(ValueError, match="into shape"):
        copy_(host, src.t())
    with pytest.raises(ValueError, match="overlaps itself"):
        copy_(host.as_strided((4, 6), (1, 1)), src)
    addresses.mark_read_only(host)
    with pytest.raises(ValueError, match="read-only"):
        copy_(host, src)
    assert not host.any()


def test_interleaved_views_are_not_overlapping(device):
    x = torch.arange(24.0, device=device).view(4, 6)
    copy_(x[:, ::2], x[:, 1::2])
    assert x[1].tolist() == [7, 7, 9, 9, 11, 11]


def test_overlap_agrees_with_counting_addresses():
    rng = random.Random(0)
    cells = torch.arange(200)
    verdicts = set()
    for _ in range(300):
        a, b = (
            cells.as_strided(
                rng.choices(range(1, 5), k=2), rng.choices(range(12), k=2), rng.randrange(30)
            )
            for _ in range(2)
        )
        shared = bool(np.isin(a.numpy(), b.numpy()).any())
        assert addresses.overlap(a, b) == shared
        verdicts.add(shared)
    assert verdicts == {False, True}


CPU, GPU0, GPU1 = torch.device("cpu"), torch.device("cuda:0"), torch.device("cuda:1")
ROWS, COLUMNS, STEPPED = (4096, 1), (1, 4096), (8192, 2)
U8, F32, F64 = torch.uint8, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("dst", "src", "threads", "pageable", "pinned"),
    [
        ((ROWS, F32, GPU0), (ROWS, F32, CPU), 8, "STAGED", "TORCH"),
        ((ROWS, F32, GPU0), (ROWS, F32, CPU), 1, "TORCH", "TORCH"),
        ((ROWS, F32, GPU0), (ROWS, U8, CPU), 1, "STAGED", "DIRECT"),
        ((COLUMNS, F32, CPU), (ROWS, F32, GPU0), 8, "STAGED", "DIRECT"),
        ((STEPPED, F32, CPU), (ROWS, F32, GPU0), 8, "STAGED", "STAGED"),
        ((ROWS, U8, GPU0), (ROWS, F64, CPU), 8, "STAGED", "STAGED"),
        ((ROWS, F32, GPU0), (ROWS, F32, GPU0), 8, "TORCH", "TORCH"),
        ((ROWS, F32, GPU0), (COLUMNS, F32, GPU0), 8, "LOCAL", "LOCAL"),
        ((ROWS, F32, GPU1), (ROWS, F64, GPU0), 8, "PEER", "PEER"),
        ((ROWS, F32, GPU0), (ROWS, F64, GPU1), 8, "TORCH", "TORCH"),
        ((ROWS, torch.complex64, GPU0), (ROWS, F32, CPU), 8, "TORCH", "TORCH"),
    ],
)
def test_routes(dst, src, threads, pageable, pinned, monkeypatch):
    monkeypatch.setattr(routes, "triton_runs_on", lambda device: True)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda here, there: here == GPU0)
    choose = routes.choose.__wrapped__
    route = choose((4096, 4096), dst, src, False, False, threads)
    assert (route.way.name, route.way_if_pinned.name) == (pageable, pinned)
    assert choose((4, 4), dst, src, False, False, threads)[:2] == (routes.Way.TORCH,) * 2


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("dst", "src"), [(GPU0, CPU), (CPU, GPU0), (GPU0, GPU0), (GPU1, GPU0)])
def test_without_triton_every_route_is_pytorchs(dst, src, affine, monkeypatch):
    monkeypatch.setattr(routes, "triton_runs_on", lambda device: False)
    sides = (ROWS, F32, dst), (ROWS, U8, src)
    route = routes.choose.__wrapped__((4096, 4096), *sides, affine, False, 8)
    assert route[:2] == (routes.Way.TORCH,) * 2


def test_routes_without_blocking(monkeypatch):
    monkeypatch.setattr(routes, "triton_runs_on", lambda device: True)

    def ways(dst, src, threads):
        route = routes.choose.__wrapped__((4096, 4096), dst, src, False, True, threads)
        return route.way.name, route.way_if_pinned.name

    assert ways((ROWS, F32, GPU0), (ROWS, U8, CPU), 1) == ("STAGED", "DIRECT")
    assert ways((ROWS, F32, GPU0), (ROWS, F64, CPU), 1) == ("TORCH", "TORCH")
    assert ways((ROWS, U8, GPU0), (ROWS, F32, CPU), 8) == ("STAGED", "TORCH")
    assert ways((ROWS, F32, CPU), (ROWS, U8, GPU0), 8) == ("STAGED", "DIRECT")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("stage", [staging.upload, staging.download])
@pytest.mark.parametrize("shape", [(), (5000,), (7, 300), (2, 3, 1500)])
def test_staging_cuts_any_shape_and_reuses_its_buffers(
    stage, shape, threads, small_slots, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    buffers = set()

    def send(dst, src, scale):
        staged = src if stage is staging.upload else dst
        buffers.add(staged.untyped_storage().data_ptr())
        dst.copy_(src * scale)

    for mode in (torch.inference_mode, torch.no_grad):
        src, scale = torch.randn(2, *shape)
        dst = torch.zeros(shape[::-1]).permute(tuple(reversed(range(len(shape)))))
        with mode():
            stage(dst, src, [scale], torch.float32, send)
        assert torch.equal(dst, src * scale)
    assert len(buffers) <= staging.SLOTS


@gpu
@pytest.mark.parametrize(("source", "target"), ROUTES[1:])
def test_no_temporary_on_the_gpu(source, target):
    src = place(torch.randint(256, (64, 256, 256, 3), dtype=torch.uint8), source)
    src = src.permute(0, 3, 1, 2)
    dst = place(torch.zeros(src.shape, dtype=torch.float16), target)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    copy_(dst, src)
    assert torch.cuda.max_memory_allocated() == before
    assert torch.equal(dst.cpu(), src.cpu().half())


@gpu
@pytest.mark.parametrize("host", ["pageable", "pinned"])
def test_blocking_copies_wait_for_a_busy_stream(host, stall, kernels_at_any_size, small_slots):
    values = torch.randn(20_000).half().float()
    src, back = place(values, host), place(torch.zeros(20_000), host)
    middle = torch.zeros(20_000, dtype=torch.float64, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first round compiles, which outlasts the stall
            values.neg_()
            src.copy_(values)
            stall()
            copy_(middle, src)
            src.zero_()
            stall()
            copy_(back, middle)
            assert torch.equal(back, values)


@gpu
def test_pinned_source_outlives_its_last_reference(stall):
    dst = torch.zeros(1 << 20, device="cuda")
    for value in (1, 2):
        src = torch.full(dst.shape, value, dtype=torch.uint8, pin_memory=True)
        stall()
        copy_(dst, src, non_blocking=True)
        del src
        reused = [torch.zeros(dst.shape, dtype=torch.uint8, pin_memory=True) for _ in range(4)]
        assert (dst == value).all()
        del reused


@gpu
def test_threads_stage_at_once(kernels_at_any_size, small_slots):
    def round_trip(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            src = torch.full((100_000,), float(value))
            there = copy_(torch.empty(100_000, device="cuda"), src, non_blocking=True)
            return torch.equal(copy_(torch.empty(100_000), there), src)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(8)))


@gpu
def test_within_a_cuda_graph():
    src, dst = torch.zeros(8, 3, device="cuda"), torch.zeros(8, 3, device="cuda").half()
    copy_(dst, src, scale=[1, 2, 3])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copy_(dst, src, scale=[1, 2, 3])
    src.fill_(2)
    graph.replay()
    assert dst.tolist() == [[2, 4, 6]] * 8


@gpu
def test_between_gpus(two_gpus, stall, kernels_at_any_size):
    for here, there in (two_gpus, two_gpus[::-1]) * 2:
        src = torch.randn(300, 200, device=here)
        with torch.cuda.device(there):
            stall()
            dst = torch.zeros(200, 300, dtype=torch.bfloat16, device=there)
        with torch.cuda.device(here):
            stall(50_000_000)
        current = torch.cuda.current_device()
        copy_(dst, src.t(), scale=2, non_blocking=True)
        assert torch.cuda.current_device() == current
        assert torch.equal(dst.cpu(), (src.t() * 2).bfloat16().cpu())
