"""The walker of nested values in `compat.tensors`."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_dict

from memopt.compat.tensors import map_tensors, tensor_leaves, tensors_in


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    content: object
    name: str = "kept"


class Row(list):
    pass


CONTAINERS = {
    "tuple": lambda x: (1, x),
    "named tuple": lambda x: collections.namedtuple("Pair", "left right")(None, x),
    "list subclass": lambda x: Row([x]),
    "deque": lambda x: collections.deque([x]),
    "immutable dict": lambda x: immutable_dict(a=x),
    "user dict": lambda x: collections.UserDict(a=x),
    "proxy": lambda x: types.MappingProxyType({"a": x}),
    "dataclasses": lambda x: Record([Record(Record(Record(x)))]),
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_what_is_found_is_what_is_mapped(make):
    value = make(x := torch.ones(1))
    mapped = map_tensors(torch.neg, value)
    assert type(mapped) is type(value)
    assert [each.item() for each in tensor_leaves([value, mapped])] == [1, -1]
    assert set(tensors_in(value)) == {x}
    assert map_tensors(lambda tensor: tensor, value, share=True) is value


def test_only_tensors_in_looks_into_plain_objects():
    normal = torch.distributions.Normal(torch.zeros(2), torch.ones(2))
    value = {"policy": torch.distributions.Independent(normal, 1), "layer": nn.Linear(1, 1)}
    assert set(tensors_in(value)) == {normal.loc, normal.scale}
    assert tensor_leaves(value) == []
    assert map_tensors(torch.neg, value)["policy"] is value["policy"]


def test_a_value_that_holds_itself_is_walked_once():
    record = Record(children := [x := torch.ones(1)])
    children += [record, types.SimpleNamespace(parent=record)]
    assert tensors_in(record) == [x]
