import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

from memopt.cli.classifier import Classifier
from memopt.resnet import build

TINY = ("--net-type", "resnet.nets:tiny")


def answers(output):
    """{file: [(percentage, class), ...]}"""
    found = {}
    for line in output.splitlines():
        if line.startswith(" "):
            chance, name = line.split("%", 1)
            found[next(reversed(found))].append((float(chance), name.strip()))
        else:
            found[line] = []
    return found


@pytest.fixture
def trained(cli, quick):
    cli.ok("train", *quick, "--n-epochs", 5)
    return "checkpoints/latest.pt"


def test_classify_names_each_class_when_there_are_fewer_than_five(cli, trained):
    Path("photos/val/green/broken.jpg").touch()
    result = cli.ok("classify", trained, "photos/val", *TINY, "--batch-size", 4)
    found = answers(result.out)
    assert len(found) == 9
    for path, guesses in found.items():
        assert len(guesses) == 3
        assert guesses[0][1] == Path(path).parent.name
        assert sum(chance for chance, _ in guesses) == pytest.approx(100, abs=0.02)
    assert "broken.jpg" in result.err
    assert "1 unreadable image skipped" in result.err


def test_classify_prints_five_numbered_classes_for_bare_weights(cli, photos):
    torch.save(build("resnet", "cifar10", 8).state_dict(), "bare.pt")
    (guesses,) = answers(cli.ok("classify", "bare.pt", "photos/val/red/0.png").out).values()
    assert len(guesses) == 5
    assert guesses == sorted(guesses, key=lambda guess: -guess[0])
    assert all(name.startswith("class ") for _, name in guesses)


def test_extract_writes_what_the_last_layer_reads(cli, trained):
    Path("photos/val/blue/0.png").write_bytes(b"")
    cli.ok("extract", trained, "photos/val", *TINY, "--batch-size", 3)
    saved = np.load("features.npz")
    assert (saved["format_version"], saved["features"].shape) == (1, (8, 8))
    state = torch.load(trained)["state_dict"]
    scores = torch.from_numpy(saved["features"]) @ state["5.weight"].T + state["5.bias"]
    found = answers(cli.ok("classify", trained, "photos/val", *TINY).out)
    assert list(found) == list(saved["paths"])
    expected = [guesses[0][0] for guesses in found.values()]
    assert (100 * scores.softmax(1).amax(1)).tolist() == pytest.approx(expected, abs=0.1)


def test_json_has_what_the_text_has(cli, trained):
    Path("photos/val/green/broken.jpg").touch()
    words = "classify", trained, "photos/val", *TINY, "--top-k", 2
    printed, found = answers(cli.ok(*words).out), json.loads(cli.ok(*words, "--json").out)
    assert (found["format_version"], found["skipped"]) == (1, ["photos/val/green/broken.jpg"])
    assert [image["path"] for image in found["images"]] == list(printed)
    for image, guesses in zip(found["images"], printed.values()):
        assert len(guesses) == 2
        for each, (chance, name) in zip(image["classes"], guesses, strict=True):
            assert each["name"] == name == ["blue", "green", "red"][each["label"]]
            assert 100 * each["probability"] == pytest.approx(chance, abs=0.01)
    assert "--top-k must be at least 1" in cli.error(*words, "--top-k", 0)


@pytest.mark.parametrize(
    ("named", "classes", "labels"),
    [
        ("photos/val", "blue green red", [0] * 2 + [1] * 3 + [-1] + [2] * 3),
        ("photos/val/red photos/val/green/0.png", "blue green red", [2, 2, 2, 1]),
        ("other", "cat dog", [1, 0, 1]),
    ],
)
def test_features_are_labelled_by_their_folders(cli, trained, photos, named, classes, labels):
    image = Path("photos/val/red/0.png").read_bytes()
    others = "train/dog/1.png", "val/cat/deeper/1.png", "val/dog/1.png"
    for path in (photos / "val/loose.png", *(Path("other", each) for each in others)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)
    Path("photos/val/blue/0.png").write_bytes(b"")
    cli.ok("extract", trained, *named.split(), *TINY)
    with np.load("features.npz") as saved:
        assert (saved["classes"].tolist(), saved["labels"].tolist()) == (classes.split(), labels)


def test_bad_input_gets_one_line(cli, trained):
    image = "photos/val/red/0.png"
    Path("features.npz").write_text("precious")
    assert "features.npz exists" in cli.error("extract", trained, image, *TINY)
    assert Path("features.npz").read_text() == "precious"
    assert "no folder gone" in cli.error("extract", trained, image, *TINY, "-o", "gone/f.npz")
    assert "end its name in .npz" in cli.error("extract", trained, image, *TINY, "-o", "f.csv")
    assert "not an image" in cli.error("classify", trained, "features.npz", *TINY)
    assert "is a folder" in cli.error("extract", trained, image, *TINY, "-o", "photos")
    assert "gone.jpg does not exist" in cli.error("classify", trained, image, "gone.jpg", *TINY)
    assert "gone.pt does not exist" in cli.error("classify", "gone.pt", image)
    assert "holds no images" in cli.error("classify", trained, "checkpoints", *TINY)
    assert "not a PyTorch file" in cli.error("classify", image, trained)
    assert "at least 1" in cli.error("classify", trained, image, *TINY, "--batch-size", 0)

    result = cli("extract", trained, "features.npz", *TINY, "-o", "none.npz")
    assert result.code == 1
    assert "None of the images is readable" in result.err
    assert not list(Path().glob("*none.npz*"))


@pytest.mark.parametrize("command", ["classify", "extract"])
def test_finite_weights_that_give_nan_are_refused(cli, photos, command):
    state = build("resnet", "cifar10", 8).state_dict()
    state["bn1.running_var"].fill_(-1)
    torch.save(state, "bare.pt")
    assert "gives NaN or infinity for photos/val" in cli.error(command, "bare.pt", "photos/val")
    assert not Path("features.npz").exists()


def test_extract_keeps_a_file_that_appeared_while_it_ran(cli, photos, monkeypatch):
    def apply(*_):
        Path("features.npz").write_text("precious")
        return [], np.zeros((0, 64))

    torch.save(build("resnet", "cifar10", 8).state_dict(), "bare.pt")
    monkeypatch.setattr(Classifier, "apply", apply)
    assert "features.npz exists" in cli.error("extract", "bare.pt", "photos/val")
    assert Path("features.npz").read_text() == "precious"


def test_control_characters_in_names_are_escaped(cli, quick, photos):
    clear = "\x1b[2J"
    for split in ("train", "val"):
        folder = (photos / split / "red").rename(photos / split / clear)
        (folder / "empty.png").touch()
        (folder / "notes.txt").touch()
    for words in (
        ("train", *quick, "--save", clear),
        ("classify", clear, "photos/val", *TINY),
        ("extract", clear, "photos/val", *TINY, "-o", f"{clear}.npz"),
    ):
        result = cli.ok(*words)
        for text in (result.out, result.err):
            assert "\x1b" not in text
            assert r"\x1b[2J" in text
    assert f"photos/val/{clear}/0.png" in np.load(f"{clear}.npz")["paths"]


@pytest.mark.pretrained
def test_pretrained_weights_recognise_a_cat(cli):
    Image.fromarray(pytest.importorskip("skimage.data").chelsea()).save("cat.jpg")
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    (guesses,) = answers(cli.ok("classify", path, "cat.jpg").out).values()
    assert guesses[0][1] in ("tabby", "tiger cat", "Egyptian cat")
