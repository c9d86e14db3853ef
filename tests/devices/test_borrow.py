"""`borrow` over NumPy, CuPy, JAX and plain buffers."""

import array
import gc
import types
import weakref

import numpy as np
import pytest
import torch

from memopt.devices import borrow, copy_

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "f2", "f8", "c8"])
@pytest.mark.parametrize("view", [np.s_[...], np.s_[1:, ::2], np.s_[0::-1], np.s_[1, 2, ...]])
def test_numpy_memory_is_shared(dtype, view):
    source = np.zeros((3, 4), dtype)
    borrow(source[view]).fill_(1)
    assert source[view].all() and np.count_nonzero(source) == source[view].size


def test_the_owner_lives_as_long_as_any_view():
    source = np.arange(5.0)
    owner = weakref.ref(source)
    view = borrow(source)[2:]
    del source
    gc.collect()
    assert owner() is not None and view.tolist() == [2, 3, 4]
    del view
    assert owner() is None


def test_buffers_and_other_protocols():
    numbers = array.array("i", [1, 2, 3])
    borrow(numbers).mul_(2)
    assert numbers.tolist() == [2, 4, 6]

    source = np.zeros(3)
    dlpack = types.SimpleNamespace(
        __dlpack__=source.__dlpack__, __dlpack_device__=source.__dlpack_device__
    )
    borrow(dlpack).add_(1)
    borrow(types.SimpleNamespace(__array_interface__=source.__array_interface__)).add_(1)
    assert source.tolist() == [2, 2, 2]


def test_read_only_memory_can_be_read_but_not_copied_into():
    data = bytes([1, 2, 3])
    tensor = borrow(data)
    assert tensor.tolist() == [1, 2, 3]
    view = tensor[1:]
    del tensor
    with pytest.raises(ValueError, match="dst is read-only"):
        copy_(view, torch.zeros(2))
    with pytest.raises(ValueError, match="dst is read-only"):
        copy_(view, torch.zeros(2).as_subclass(type("Subclass", (torch.Tensor,), {})))
    assert list(data) == [1, 2, 3]


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        (np.arange(4.0)[::-1], ValueError, "negative"),
        (np.arange(4.0).astype(">f8"), ValueError, "byte order"),
        (np.zeros(4, "u1,f4")["f1"], ValueError, "not multiples"),
        (np.zeros(9, "u1")[1:].view("f4"), ValueError, "not aligned"),
        (np.array(["a"]), TypeError, "no dtype"),
        (np.array([None]), TypeError, "no dtype"),
        (np.ma.zeros(2), TypeError, "mask"),
        ([1.0, 2.0], TypeError, "without a copy"),
        (np.float32(1), TypeError, "without a copy"),
    ],
)
def test_raises_rather_than_copy(source, error, cause):
    with pytest.raises(error, match=cause):
        borrow(source)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(dtype, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    source = pytest.importorskip("jax.numpy").arange(6, dtype=dtype)
    tensor = borrow(source)
    assert tensor.data_ptr() == source.unsafe_buffer_pointer()
    assert borrow(np.asarray(source)).tolist() == [0, 1, 2, 3, 4, 5]
    del source
    gc.collect()
    assert (tensor.tolist(), tensor.dtype) == ([0, 1, 2, 3, 4, 5], getattr(torch, dtype))
    with pytest.raises(ValueError, match="read-only"):
        copy_(tensor, torch.zeros(6))


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_cupy_is_shared_kept_alive_and_ordered(protocol, stall):
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream(non_blocking=True)
    for value in (1, 2):  # the first round compiles, which outlasts the stall
        with stream:
            source = cupy.zeros((4, 6), "f4")[:, ::2]
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                stall()
            source.fill(value)
            address = source.data.ptr
            if protocol == "interface":
                interface = source.__cuda_array_interface__
                source = types.SimpleNamespace(__cuda_array_interface__=interface, owner=source)
            tensor = borrow(source)
            del source
            cupy.zeros((4, 6), "f4")  # would take the memory, had it been freed
        assert tensor.data_ptr() == address
        assert tensor.tolist() == [[value] * 3] * 4
    with pytest.raises(ValueError, match="negative"):
        borrow(cupy.zeros(4)[::-1])
