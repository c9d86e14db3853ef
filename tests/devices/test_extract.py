"""`extract` against a plain loop."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, TensorDataset
from tqdm import tqdm

import memopt
from memopt.devices import GPU, extract, extraction

COUNT = 101  # fills the ring more than once, and ends on a short batch


@pytest.fixture
def model(device):
    layers = nn.Flatten(), nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 5)
    return nn.Sequential(*layers).to(device)


@pytest.fixture
def patches():
    return np.random.default_rng(0).random((COUNT, 2, 4, 4), dtype=np.float32)


@torch.no_grad()
def plain(model, patches):
    weight = next(model.parameters())
    return model.eval()(torch.tensor(patches).to(weight)).float().cpu().numpy()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def reusing(patches):
    buffer = np.empty_like(patches[0])
    for patch in patches:
        buffer[:] = patch
        yield buffer


def mapped(patches, folder):
    np.save(folder / "patches.npy", patches)
    return np.load(folder / "patches.npy", mmap_mode="r")


class Indexed:
    def __init__(self, patches):
        self.patches = patches
        self.shape = patches.shape[1:]

    def __len__(self):
        return len(self.patches)

    def __getitem__(self, index):
        return self.patches[index % len(self)]  # never raises IndexError


class Patches(Indexed, Dataset):
    pass


SOURCES = {
    "array": lambda x, _: x,
    "float64": lambda x, _: x.astype(np.float64),
    "big-endian": lambda x, _: x.astype(">f4"),
    "negative strides": lambda x, _: x[::-1].copy()[::-1],
    "memory map": mapped,
    "list of arrays": lambda x, _: list(x),
    "list of read-only arrays": lambda x, _: list(np.broadcast_to(x, x.shape)),
    "list of reversed views": lambda x, _: list(x[..., ::-1].copy()[..., ::-1]),
    "list of big-endian arrays": lambda x, _: list(x.astype(">f4")),
    "list of tensors": lambda x, _: list(torch.tensor(x)),
    "list of float64 arrays": lambda x, _: list(x.astype(np.float64)),
    "list of float64 tensors": lambda x, _: list(torch.tensor(x).double()),
    "mixed list": lambda x, _: [torch.tensor(x[0]), *x[1:]],
    "nested lists": lambda x, _: x.tolist(),
    "generator": lambda x, _: reusing(x),
    "dataset": lambda x, _: Patches(x),
    "loader": lambda x, _: DataLoader(Patches(x), batch_size=7),
    "indexed": lambda x, _: Indexed(x),
    "loader's iterator": lambda x, _: iter(DataLoader(x, batch_size=7)),
    "loader with a progress bar": lambda x, _: tqdm(DataLoader(x, batch_size=7), disable=True),
    "loader of single samples": lambda x, _: DataLoader(x, batch_size=None),
    "loader that samples batches": lambda x, _: DataLoader(
        x, batch_size=None, sampler=BatchSampler(range(COUNT), 7, False)
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_sources(model, patches, source, tmp_path):
    result = extract(model, SOURCES[source](patches, tmp_path), 2)
    assert isinstance(result, np.ndarray)
    close(result, plain(model, patches))


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_any_thread_count_in_inference_mode(model, patches, convert, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with torch.inference_mode():
        for data in (patches, patches.astype(np.float64)):
            close(extract(model, convert(data), 2), plain(model, patches))


def test_a_tensor_gives_a_host_tensor(model, patches, device):
    result = extract(model, torch.tensor(patches, device=device))
    close(result.numpy(), plain(model, patches))


def test_batches_have_the_size_asked_for(model, patches):
    sizes = []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    extract(model, iter(patches), 8)
    assert sizes == [8] * 12 + [5]


def test_through_a_wrapper(model, patches, device):
    close(extract(GPU(model, device, "cpu"), patches, 16), plain(model, patches))


def test_an_optimized_model(model, patches):
    expected = plain(model, patches)
    close(extract(memopt.optimize(model.train()), patches, 16), expected)
    status = memopt.status(model)
    assert status.planned_calls == 7 and not status.eager_calls


def test_bytes_are_normalised_and_tokens_left_alone(model, patches, device):
    pixels = (patches * 255).astype(np.uint8)
    result = extract(model, pixels, 16, scale=[1 / 255, 1 / 128], shift=-0.5)
    close(result, plain(model, pixels * np.array([1 / 255, 1 / 128])[:, None, None] - 0.5))
    table = nn.Embedding(9, 3).to(device)
    close(extract(table, [8, 0, 3], 2), table.weight[[8, 0, 3]].detach().cpu())


def test_bfloat16_reaches_numpy_as_float32(model, patches):
    result = extract(model.bfloat16(), patches, COUNT)
    assert result.dtype == np.float32
    close(result, plain(model, patches))
    close(extract(model, list(patches), COUNT), result)


def test_large_results_shrink_the_groups(monkeypatch):
    monkeypatch.setattr(extraction, "GROUP_BYTES", 1024)
    done = []
    extract(nn.Linear(1, 64), [[1.0]] * 20, 2, progress=lambda count, _: done.append(count))
    assert done == [2, 4, 8, 12, 16, 20]


def test_an_in_place_model_leaves_the_data_alone(patches):
    data = patches - 0.5
    close(extract(nn.ReLU(inplace=True), data, 4), np.maximum(patches - 0.5, 0))
    assert data.min() < 0


def test_out(model, patches, tmp_path):
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (COUNT, 5))
    assert extract(model, patches, 4, out=out) is out
    close(out, plain(model, patches))
    assert extract(model, iter(patches[:9]), 4, out=out).shape == (9, 5)
    with pytest.raises(ValueError, match="more samples"):
        extract(model, iter(patches), 4, out=out[:50])


def test_no_samples(model, patches):
    assert extract(model, patches[:0]).shape == (0, 5)
    assert len(extract(model, [])) == 0


@pytest.mark.parametrize("training", [False, True])
def test_modes_are_restored_even_on_failure(model, patches, training):
    model.train(training)[2].train(not training)
    before = [module.training for module in model.modules()]

    def failing():
        yield from patches
        raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        extract(model, failing(), 4)
    assert [module.training for module in model.modules()] == before
    assert model[2].num_batches_tracked == 0


def test_progress(model, patches, capsys):
    calls = []
    extract(model, patches, 4, progress=lambda *call: calls.append(call))
    assert len(calls) > 1 and calls == sorted(calls) and calls[-1] == (COUNT, COUNT)
    assert capsys.readouterr().err == ""
    extract(model, iter(patches), progress=True)
    assert capsys.readouterr().err.endswith("101 samples\n")


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (np.ones((COUNT - 1, 5), np.float32), ValueError, "each of 101 samples"),
        (np.ones((COUNT, 6), np.float32), ValueError, r"gives shape \(5,\)"),
        (np.ones((COUNT, 5), np.int32), TypeError, "dtype torch.int32"),
        (read_only(np.ones((COUNT, 5), np.float32)), ValueError, "out is read-only"),
    ],
)
def test_a_bad_out_is_left_alone(model, patches, out, error, cause):
    with pytest.raises(error, match=cause):
        extract(model, patches, 4, out=out)
    assert (out == 1).all()


PAIRS = TensorDataset(torch.arange(12), torch.zeros(12).long())


@pytest.mark.parametrize(
    "make",
    [
        lambda: PAIRS,
        lambda: DataLoader(PAIRS, batch_size=5),
        lambda: iter(DataLoader(PAIRS, batch_size=5)),
        lambda: DataLoader(TensorDataset(torch.arange(12)), batch_size=5),
        lambda: DataLoader([{"label": 0, "ids": n} for n in range(12)], batch_size=5),
        lambda: zip(np.arange(12), np.zeros(12, "f4")),
        lambda: [(n, "label") for n in range(12)],
        lambda: [{"name": "a", "input": n, "other": 0} for n in range(12)],
    ],
)
def test_labels_are_left_out(make):
    table = nn.Embedding(12, 3)
    close(extract(table, make(), 4), table.weight.data)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: list(DataLoader(PAIRS, batch_size=4)), 1),
        (lambda: list(DataLoader([{"ids": n, "label": 0} for n in range(12)], batch_size=4)), 1),
        (lambda: DataLoader([{"ids": n, "other": 0} for n in range(12)], batch_size=4), 0),
        (lambda: TensorDataset(*[torch.arange(12)] * 3), 0),
    ],
)
def test_the_advice_for_ambiguous_items_gives_a_row_for_each_sample(make, advice):
    table = nn.Embedding(12, 3)
    with pytest.raises(TypeError, match="one array") as refusal:
        extract(table, make())
    expression = re.findall(r"\(\S+ for .*?\)", str(refusal.value))[advice]
    close(extract(table, eval(expression, {"data": make(), "input_key": "ids"})), table.weight.data)


def test_hugging_face_inputs_and_outputs(device):
    transformers, datasets = pytest.importorskip("transformers"), pytest.importorskip("datasets")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.BertConfig(**sizes, intermediate_size=8, initializer_range=1.0)
    classifier = transformers.BertForSequenceClassification(config).to(device).eval()
    ids, mask = torch.randint(9, (7, 6)), (torch.arange(6) <= torch.arange(7)[:, None]).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": torch.zeros(7).long()}
    with torch.no_grad():
        logits = classifier(ids.to(device), mask.to(device)).logits.cpu()
        hidden, pooled = (x.cpu() for x in classifier.bert(ids.to(device), mask.to(device))[:2])

    table = datasets.Dataset.from_dict(batch | {"text": list("abcdefg")})
    for data in (batch, table, DataLoader(table.with_format("torch"), batch_size=2)):
        close(extract(classifier, data, 3), logits)
    close(extract(classifier.bert, batch), hidden)
    for output in ("pooler_output", 1, -1, lambda result: result.pooler_output):
        close(extract(classifier.bert, batch, output=output), pooled)
    with pytest.raises(TypeError, match="one of 'last_hidden_state', 'pooler_output'"):
        extract(classifier.bert, batch, output="logits")
    with pytest.raises(TypeError, match="clearly an input"):  # the mask is no label
        extract(classifier, TensorDataset(ids, mask))


def test_a_slice_that_comes_short_is_not_broadcast(patches):
    class Short:
        shape = patches.shape

        def __getitem__(self, index):
            return patches[index][:1]

    with pytest.raises(ValueError, match=r"data\[0:\d+\] has shape \(1, 2, 4, 4\)"):
        extract(nn.Identity(), Short())


@pytest.mark.parametrize("source", ["array", "list of arrays", "generator", "nested lists"])
def test_under_another_default_device(model, patches, source):
    expected = plain(model, patches * 2)
    with torch.device("cuda" if torch.cuda.is_available() else "meta"):
        close(extract(model, SOURCES[source](patches, None), 2, scale=[2, 2]), expected)


def test_bad_input(model, patches):
    with pytest.raises(TypeError, match="mask"):
        extract(model, np.ma.masked_less(patches, 0.5))
    out = np.ones((COUNT + 1, 5), np.float32)
    with pytest.raises(ValueError, match=r"Sample 101 has shape \(4, 4\)"):
        extract(model, [*patches, patches[0, 0]], 4, out=out)
    assert (out == 1).all()
    with pytest.raises(TypeError, match="Sample 1 has dtype"):
        extract(model, iter([patches[0], patches[1].astype(np.int64)]))
    with pytest.raises(TypeError, match="clearly an input"):
        extract(model, enumerate(patches))
    with pytest.raises(ValueError, match="overlap"):
        extract(nn.Identity(), patches, out=patches)
    with pytest.raises(ValueError, match="batch_size"):
        extract(model, patches, 0)
    with pytest.raises(ValueError, match="a row for each sample"):
        extract(nn.Flatten(0), patches)
    with pytest.raises(TypeError, match="one tensor"):
        extract(nn.MaxPool2d(2, return_indices=True), patches)


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_with_the_data():
    model = nn.Linear(1024, 64).cuda()
    peaks = []
    for count in (256, 256, 20_000):
        torch.cuda.reset_peak_memory_stats()
        extract(model, np.ones((count, 1024), np.float32))
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= peaks[1]


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["upload", "compute", "download"])
def test_a_stalled_stream_changes_nothing(model, patches, slow, stall, monkeypatch):
    launch = extraction._Pipeline._launch

    def stalled(self, slot):
        with torch.cuda.stream(getattr(self, slow)):
            stall(30_000_000)
        launch(self, slot)

    expected = plain(model, patches)
    monkeypatch.setattr(extraction._Pipeline, "_launch", stalled)
    close(extract(model, patches, 2), expected)
