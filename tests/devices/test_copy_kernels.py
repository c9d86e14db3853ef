"""The copy kernels against their reference, on the GPU or in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from memopt.devices.routes import KERNEL_DTYPES

kernels = pytest.importorskip("memopt.kernels.copy", exc_type=ImportError)

# The interpreter converts with NumPy, which remarks on infinities and masked lanes.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REMOTE = [None, "src", "dst"]


def place(tensor, device, remote):
    if remote:
        return tensor.pin_memory() if device.type == "cuda" else tensor.clone()
    return tensor.to(device, copy=True)


def check(device, dst, src, remote=None, dst_view=None, src_view=None, scale=None, shift=None):
    """Compares all of dst's storage, so that a write outside the view shows."""
    dst_view, src_view = dst_view or (lambda x: x), src_view or (lambda x: x)
    expected = dst.clone()
    kernels.reference(dst_view(expected), src_view(src), scale, shift)
    dst, src = place(dst, device, remote == "dst"), place(src, device, remote == "src")
    shape = dst_view(dst).shape
    operands = [x if x is None else x.to(device).expand(shape) for x in (scale, shift)]
    kernels.copy(dst_view(dst), src_view(src), *operands, remote=remote)
    if device.type == "cuda":
        torch.cuda.synchronize()
    torch.testing.assert_close(dst.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def awkward_values(dtype, target):
    """Everything whose conversion C++ defines: extremes, ties, subnormals, non-finite values."""
    if dtype == torch.bool:
        return torch.rand(300) < 0.5
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        bits = torch.randint(-(2**63), 2**63 - 1, (300,)) >> torch.randint(64, (300,))
        return torch.cat([bits, torch.tensor([info.min, info.max, 0, 256, 2049])]).to(dtype)
    if not target.is_floating_point and target != torch.bool:
        reach = min(torch.iinfo(target).max, torch.finfo(dtype).max) * 0.99
        return ((torch.rand(300, dtype=torch.float64) * 2 - 1) * reach).to(dtype)
    special = [0.0, -0.0, "inf", "-inf", "nan", 65520, 3.4e38, 1e-40, 6e-8, 1e-300]
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40]
    spread = torch.randn(300, dtype=torch.float64) * 10.0 ** torch.randint(-9, 9, (300,))
    listed = torch.tensor([float(x) for x in special + ties], dtype=torch.float64)
    return torch.cat([spread, listed]).to(dtype)


@pytest.mark.parametrize("source", KERNEL_DTYPES, ids=str)
def test_every_pair_of_dtypes(device, source):
    for target in KERNEL_DTYPES:
        src = awkward_values(source, target)
        check(device, torch.ones(src.shape, dtype=target), src)


def same(x):
    return x


# dst's storage and view, then src's.
LAYOUTS = {
    "scalar": ((), same, (), same),
    "several blocks": ((9001,), same, (9001,), same),
    "misaligned": ((9010,), lambda x: x[3:9004], (9010,), lambda x: x[5:9006]),
    "transposed": ((70, 130), same, (130, 70), torch.t),
    "to channels first": ((2, 3, 17, 19), same, (2, 17, 19, 3), lambda x: x.permute(0, 3, 1, 2)),
    "to channels last": ((2, 16, 32, 3), lambda x: x.permute(0, 3, 1, 2), (2, 3, 16, 32), same),
    "cropped": ((5, 40, 64), lambda x: x[1:, 3:35, 16:48], (4, 33, 48), lambda x: x[:, 1:, :32]),
    "stepped": ((30, 50), lambda x: x[::2, 1::2], (45, 75), lambda x: x[::3, ::3]),
    "broadcast": ((6, 7, 8), same, (7, 1), lambda x: x.expand(6, 7, 8)),
    "broadcast rows": ((40, 48), same, (48,), lambda x: x.expand(40, 48)),
    "six dimensions": (
        (2, 3, 2, 3, 4, 5),
        same,
        (5, 3, 2, 4, 2, 3),
        lambda x: x.permute(2, 5, 4, 1, 3, 0),
    ),
}


@pytest.mark.parametrize("remote", REMOTE)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(device, name, remote):
    dst_shape, dst_view, src_shape, src_view = LAYOUTS[name]
    src = torch.randint(256, src_shape, dtype=torch.uint8)
    check(device, torch.full(dst_shape, -1.0), src, remote, dst_view, src_view)


@pytest.mark.parametrize("remote", REMOTE)
@pytest.mark.parametrize("name", ["to channels first", "to channels last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_normalising(device, name, remote, dtype):
    dst_shape, dst_view, src_shape, src_view = LAYOUTS[name]
    src = torch.randint(256, src_shape, dtype=torch.uint8)
    dst = torch.zeros(dst_shape, dtype=dtype)
    check(device, dst, src, remote, dst_view, src_view, *torch.randn(2, 3, 1, 1))


@pytest.mark.parametrize("name", ["scale", "shift"])
@pytest.mark.parametrize("source", [torch.bool, torch.bfloat16, torch.int64], ids=str)
def test_scale_or_shift_alone(device, name, source):
    src = (torch.randn(5, 7) * 2).long().to(source)
    values = {name: torch.randn(7, dtype=torch.float64)}
    check(device, torch.zeros(5, 7, dtype=torch.float64), src, **values)


def test_programs_loop_over_a_remote_side(device):
    src = torch.randn(140_001, dtype=torch.float64)
    dst = torch.zeros(140_001)
    launch = kernels.plan(dst, src, None, "src")
    assert launch.programs * launch.arguments[-2] < len(src)
    check(device, dst, src, "src")


def test_one_layout_at_changing_alignments(device):
    for start in (0, 0, 1, 4, 1):
        window = slice(start, start + 4096)
        view = lambda x, window=window: x[window]  # noqa: E731
        check(device, torch.zeros(4200).half(), torch.randn(4200), None, view, view)


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_beyond_32_bits(device, transposed):
    # Untouched pages of the host cost nothing.
    src = torch.empty(2**31 + 2**20, dtype=torch.uint8, device=device)
    src = src.as_strided((3, 5), (2**30 + 7, 1))
    src.copy_(torch.arange(15).view(3, 5))
    src = src.t() if transposed else src
    dst = torch.zeros(src.shape, device=device)
    kernels.copy(dst, src)
    assert torch.equal(dst, src.float())


def test_compiles_with_vector_access_to_the_remote_side():
    root = Path(__file__).parents[2]
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), env.get("PYTHONPATH")]))
    script = Path(__file__).with_name("compile_copy_kernels.py")
    done = subprocess.run(
        [sys.executable, script, "80", "90"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
