"""What a new user gives `optimize`: a batch from the loader, or a shape alone."""

import collections
import dataclasses

import pytest
import torch
from compare import assert_planned
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import memopt
from memopt.driver.examples import example_for

X, Y = torch.linspace(-1, 1, 32).view(4, 8), torch.arange(4)
Pair = collections.namedtuple("Pair", "label x")


@dataclasses.dataclass
class Record:
    x: torch.Tensor


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


class WithLoss(nn.Linear):
    def forward(self, x, targets=None):
        return nn.functional.cross_entropy(super().forward(x), targets)


class Unpacking(nn.Linear):
    def forward(self, pair):
        x, y = pair
        return nn.functional.cross_entropy(super().forward(x), y)


class Indexing(nn.Linear):
    def forward(self, sample):
        return super().forward(sample["image"] if isinstance(sample, dict) else sample.x)


@pytest.mark.parametrize(
    ("kind", "batch", "call"),
    [
        (nn.Linear, X, lambda model, x: model(x)),
        (Masked, [X, Y], lambda model, batch: model(batch[0])),
        (Masked, Pair(Y, X), lambda model, batch: model(batch.x)),
        (Masked, {"x": X, "mask": X > 0}, lambda model, batch: model(**batch)),
        (Masked, {"id": ["a"], "y": Y, "x": X}, lambda model, batch: model(batch["x"])),
        (nn.Linear, {"image": X, "label": Y}, lambda model, batch: model(batch["image"])),
        (WithLoss, (X, Y), lambda model, batch: model(*batch)),
        (Unpacking, [X, Y], lambda model, batch: model(batch)),
        (Indexing, {"image": X, "label": Y}, lambda model, batch: model(batch)),
        (Indexing, Record(X), lambda model, batch: model(batch)),
    ],
)
def test_a_batch_plans_the_call_that_the_loop_will_make(device, kind, batch, call):
    model = memopt.optimize(kind(8, 4, device=device), batch)
    (plan,) = memopt.status(model).plans
    call(model, memopt.compat.tensors.map_tensors(lambda x: x.to(device), batch)).sum().backward()
    assert_planned(model)
    assert len(memopt.status(model).plans) == 1 and "training" in repr(plan)


def test_a_function_takes_a_batch_too():
    layer = nn.Linear(8, 4)
    step = memopt.optimize(lambda x, y: nn.functional.cross_entropy(layer(x), y), [X, Y])
    assert len(memopt.status(step).plans) == 1


def test_a_language_model_takes_a_tokenizers_batch_or_a_shape(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=32, num_hidden_layers=1, use_cache=False)
    model, ids = transformers.LlamaForCausalLM(config).to(device), torch.randint(32, (2, 8))
    batch = transformers.BatchEncoding({"input_ids": ids, "labels": ids})
    memopt.optimize(model, batch)(**batch.to(device)).loss.backward()
    assert len(memopt.status(model).plans) == 1
    assert example_for(model, (2, 8), None, None).args[0].dtype == torch.long


@pytest.mark.parametrize(
    ("layers", "shape", "dtype"),
    [
        ([nn.Embedding(5, 8), nn.Linear(8, 8)], (4, 8), torch.long),
        ([nn.Linear(6, 5), nn.Embedding(5, 6)], (4, 8), torch.long),
        ([nn.EmbeddingBag(5, 6)], (4, 8), torch.long),
        ([nn.Embedding(5, 6), nn.Linear(6, 1)], (4, 2, 8), torch.long),
        ([nn.Linear(8, 6), nn.Embedding(5, 6)], (4, 8), torch.float32),
        ([nn.Embedding(5, 6), nn.Linear(8, 6)], (4, 5, 8), torch.float32),
        ([nn.Embedding(5, 6), nn.Conv2d(3, 6, 1)], (4, 3, 8, 8), torch.float32),
    ],
)
def test_a_shape_is_of_token_ids_if_an_embedding_comes_first(layers, shape, dtype):
    assert example_for(nn.ModuleList(layers), shape, None, None).args[0].dtype == dtype


def test_where_the_layers_mislead_the_other_kind_of_input_is_tried():
    class Table(nn.Linear):
        def forward(self, ids):
            return nn.functional.embedding(ids, self.weight)

    class Positions(nn.Embedding):
        def forward(self, x):
            return nn.functional.linear(x, self.weight)

    for model in (Table(8, 8), Positions(8, 8)):
        assert memopt.status(memopt.optimize(model, (4, 8))).plans


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (DataLoader(TensorDataset(X, Y)), r"next\(iter\(loader\)\)"),
        ({"input_ids": [[1] * 999] * 99}, "return_tensors"),
        ([[0, 1] * 999] * 99, "positive integer"),
        ([[1] * 9] * 99, "fails on input_size"),
        ({f"key{n}": torch.ones(99, 9) for n in range(99)}, "fails on this batch"),
    ],
)
def test_an_error_gives_advice_and_never_the_whole_batch(given, advice):
    with pytest.raises(ValueError, match=advice) as caught:
        memopt.optimize(nn.Linear(8, 8), given)
    assert len(str(caught.value)) < 600
