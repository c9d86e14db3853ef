import hashlib
import pickle
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import CIFAR10, CIFAR100, ImageFolder
from torchvision.transforms import v2

from memopt import copy_
from memopt.resnet import Options, setup
from memopt.resnet.data.datasets import load_data
from memopt.resnet.data.decoding import UnreadableImage
from memopt.resnet.data.feed import Feed, Shard
from memopt.resnet.data.images import read_image
from memopt.resnet.data.listing import list_images
from memopt.resnet.data.masks import read_class_list
from memopt.resnet.data.transforms import Crop, Letterbox
from memopt.resnet.recipes import IMAGENET

ORANGE = Image.new("RGB", (4, 2), (255, 102, 0))


def labelled(samples):
    return [(Path(path).parent.name, label) for path, label in samples.samples]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (4, 2), 70), (70, 70, 70)),
        ("bilevel.png", Image.new("1", (4, 2), 1), (255, 255, 255)),
        ("16-bit.png", Image.fromarray(np.full((2, 4), 70 * 257, np.uint16)), (70, 70, 70)),
        ("float.tif", Image.new("F", (4, 2), 0.2), (51, 51, 51)),
        ("cmyk.JPG", ORANGE.convert("CMYK"), (255, 102, 0)),
        ("palette.gif", ORANGE.convert("P"), (255, 102, 0)),
        ("opaque.png", ORANGE.convert("RGBA"), (255, 102, 0)),
        ("clear.png", Image.new("RGBA", (4, 2), (9, 9, 9, 0)), (255, 255, 255)),
        ("grey-alpha.png", Image.new("LA", (4, 2), (0, 51)), (204, 204, 204)),
    ],
)
def test_every_colour_mode_reads_as_it_looks(name, image, expected):
    image.save(name)
    decoded = read_image(name)
    assert decoded.mode == "RGB"
    assert decoded.getpixel((1, 1)) == pytest.approx(expected, abs=2)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotated a quarter turn
    ORANGE.save("phone.jpg", exif=exif)
    assert read_image("phone.jpg").size == (2, 4)


def test_values_with_no_known_range_are_not_guessed():
    Image.new("F", (4, 2), 300.0).save("depth.tif")
    with pytest.raises(UnreadableImage, match="outside 0 to 1"):
        read_image("depth.tif")


def test_a_real_folder(photos):
    composed, decomposed = (unicodedata.normalize(form, "café au lait") for form in ("NFC", "NFD"))
    (photos / "train/green").rename(photos / "train" / composed)
    (photos / "val/green").rename(photos / "val" / decomposed)
    shutil.rmtree(photos / "val/blue")
    for name in ("red/Été 1.JPEG", "red/2019/nested.PNG"):
        (photos / "train" / name).parent.mkdir(exist_ok=True)
        ORANGE.save(photos / "train" / name)
    litter = [".DS_Store", "Thumbs.db", "red/Thumbs.db", "red/._0.png", "red/notes.txt"]
    litter += [".ipynb_checkpoints/0.png", "red/.ipynb_checkpoints/0.png", "__MACOSX/red/0.png"]
    for name in litter:
        (photos / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / "train" / name).touch()

    data = load_data(Options(data=photos.rename(".hidden parent")), None)
    assert data.classes == ["blue", composed, "red"]
    assert len(data.train) == 3 * 8 + 2
    assert [label for _, label in labelled(data.val)] == [1, 1, 1, 2, 2, 2]


def test_images_come_in_torchvisions_order(photos):
    for name in ("red/a/z.png", "red/a b/1.png", "red/a/b/1.png", "red/z.png", "red 2/1.png"):
        (photos / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        ORANGE.save(photos / "train" / name)
    ours = load_data(Options(data=photos), None).train
    assert ours.samples == ImageFolder(photos / "train").samples


def test_all_that_is_passed_over_is_counted(cli, quick, photos):
    (photos / "train/violet").mkdir()
    for name in ("train/a.png", "train/b.png", "train/violet/1.tga", "val/red/1.tga"):
        ORANGE.save(photos / name)
    (photos / "train/red/download").touch()
    (photos / "train/red/Thumbs.db").touch()
    lines = cli.ok("train", *quick, "--n-epochs", 1).err.replace(f"{photos}/", "").splitlines()
    assert [line.removeprefix("memopt: ") for line in lines] == [
        "passed over 2 files without an image's extension (1 .tga, 1 none), "
        "such as train/red/download",
        "passed over 2 images outside the class folders, such as train/a.png",
        "train has no image of the class violet",
        "passed over 1 file without an image's extension (1 .tga): val/red/1.tga",
    ]
    for command in ("classify", "extract"):
        assert "(1 .tga)" in cli.ok(command, "checkpoints", "photos/val", *quick[-2:]).err
    assert "(1 .tga)" in cli.error("classify", "checkpoints", "photos/train/violet")


@pytest.mark.parametrize(
    ("link", "target"),
    [("red/up", "."), ("red/up", ".."), ("red/up", "../.."), ("up", ".."), ("blue/a", "../red")],
)
def test_a_linked_folder_repeats_no_image(photos, link, target):
    before = load_data(Options(data=photos), None)
    (photos / "train" / link).symlink_to(target)
    data = load_data(Options(data=photos), None)
    assert (data.classes, data.train.samples) == (before.classes, before.train.samples)
    assert data.notices == [
        f"passed over 1 linked folder that would repeat images: {photos / 'train' / link}"
    ]


def test_a_link_to_a_folder_elsewhere_is_followed_once(photos):
    Path("links").mkdir()
    for name in "ab":
        Path("links", name).symlink_to(photos / "val/red")
    assert list_images(Path("links")).images == [Path(f"links/a/{i}.png") for i in range(3)]


def test_a_test_needs_only_val_and_keeps_the_models_labels(cli, quick, photos):
    cli.ok("train", *quick, "--n-epochs", 5)
    shutil.rmtree(photos / "train")
    shutil.rmtree(photos / "val/blue")
    assert "top-1 100.00%" in cli.ok("train", *quick, "--retrain", "checkpoints", "--test-only").out


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_images_are_named_skipped_and_counted(cli, quick, photos, workers):
    whole = (photos / "train/red/0.png").read_bytes()
    (photos / "train/red/cut.png").write_bytes(whole[: len(whole) // 2])
    (photos / "train/blue/empty.jpg").touch()
    (photos / "val/red/page.jpg").write_text("<html>")
    (photos / "val/red/dangling.jpg").symlink_to("gone")
    result = cli.ok("train", *quick, "--n-epochs", 4, "--n-threads", workers)
    for name in ("cut.png", "empty.jpg", "page.jpg", "dangling.jpg"):
        assert result.err.count(name) == 1
    assert "4 unreadable images skipped" in result.out
    assert [entry["skipped_images"] for entry in cli.log()] == [4] * 4
    assert cli.log()[-1]["val_top1"] == 100  # they count neither as right nor as wrong


@pytest.mark.parametrize(("split", "word"), [("train", "training"), ("val", "validation")])
def test_nothing_readable_is_an_error(cli, quick, photos, split, word):
    for path in (photos / split).rglob("*.png"):
        path.write_bytes(b"")
    result = cli("train", *quick)
    assert result.code == 1
    assert f"None of the {word} images is readable" in result.err.splitlines()[-1]


def test_folders_that_cannot_be_labelled(cli, quick, photos):
    (photos / "val/blue").rename(photos / "val/Blau")
    assert "Blau is a class that the training set does not have" in cli.error("train", *quick)
    for path in (photos / "train").rglob("*.png"):
        path.unlink()
    assert "hold no images" in cli.error("train", *quick)
    for path in (photos / "train").iterdir():
        path.rmdir()
    assert "has no class folders" in cli.error("train", *quick)


@pytest.mark.parametrize(("n", "ranks", "size"), [(10, 1, 4), (9, 2, 4), (1, 3, 4), (8, 2, 2)])
def test_ranks_get_equal_batches_that_cover_the_set(n, ranks, size):
    def dealt(wrap):
        return np.stack([Shard(r, ranks, size).deal(np.arange(n), wrap=wrap) for r in range(ranks)])

    assert set(dealt(True).flat) == set(range(n))
    assert sorted(index for index in dealt(False).flat if index >= 0) == list(range(n))


def test_training_batches_are_uint8_and_change_with_the_epoch(photos):
    options = Options(data=photos, n_threads=0)
    feed = Feed(load_data(options, None), options, replace(IMAGENET, size=16), Shard(0, 1, 8), -100)

    def first(epoch):
        return next(iter(feed.training(epoch)))

    state = torch.get_rng_state()
    assert (first(1).pixels.dtype, first(1).pixels.shape) == (torch.uint8, (8, 3, 16, 16))
    assert torch.equal(first(1).pixels, first(1).pixels)
    assert not torch.equal(first(1).targets, first(2).targets)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("ten_crop", [False, True])
def test_test_images_match_torchvisions_recipe(device, ten_crop):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))
    pixels, _ = Crop("imagenet", IMAGENET, ten_crop)(image, 0)
    ours = copy_(torch.empty(pixels.shape, device=device), pixels, **IMAGENET.affine())
    resized = v2.functional.pil_to_tensor(v2.Resize(256)(image)) / 255
    crops = v2.TenCrop(224)(resized) if ten_crop else [v2.CenterCrop(224)(resized)]
    normalise = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(ours.cpu(), normalise(torch.stack(crops)))


@pytest.fixture(params=[CIFAR10, CIFAR100])
def cifar(request, tmp_path, monkeypatch):
    """A few images in CIFAR's format, unpacked in ./cifar."""
    kind = request.param
    folder = tmp_path / "cifar" / kind.base_folder
    folder.mkdir(parents=True)

    def write(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return hashlib.md5((folder / name).read_bytes()).hexdigest()

    labels = "labels" if kind is CIFAR10 else "fine_labels"
    batch = {"data": np.repeat(np.uint8([[0], [255]] * 4), 3072, 1), labels: [0, 1] * 4}
    monkeypatch.setattr(kind, "train_list", [["train", write("train", batch)]])
    monkeypatch.setattr(kind, "test_list", [["test", write("test", batch)]])
    checksum = write(kind.meta["filename"], {kind.meta["key"]: ["night", "day"]})
    monkeypatch.setattr(kind, "meta", kind.meta | {"md5": checksum})
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))
    return kind.__name__.lower(), folder


def test_cifar_from_a_folder(cli, cifar):
    name, folder = cifar
    flags = ["train", "--dataset", name, "--depth", 8, "--n-epochs", 1, "--n-threads", 0]
    assert "2 classes, 8 training" in cli.ok(*flags, "--data", "cifar", "--ten-crop").out
    assert load_data(Options(dataset=name, data=folder), None).classes == ["night", "day"]
    assert f"{folder.name} does not exist" in cli.error(*flags, "--data", "elsewhere")
    (folder / "test").write_bytes(b"")
    assert "incomplete or damaged" in cli.error(*flags, "--data", "cifar")


def test_cifar_downloads_without_data(cli, cifar, monkeypatch):
    def offline(url, root, **_):
        raise URLError("no route")

    def online(url, root, **_):
        shutil.copytree(folder, root / folder.name)

    name, folder = cifar
    monkeypatch.setattr("torchvision.datasets.cifar.download_and_extract_archive", offline)
    assert "Cannot download" in cli.error("train", "--dataset", name)
    monkeypatch.setattr("torchvision.datasets.cifar.download_and_extract_archive", online)
    assert len(load_data(Options(dataset=name), None).val) == 8


@pytest.fixture
def scenes(tmp_path):
    """Red, labelled 0, beside blue, labelled 1. The top row is ignored."""
    for split, count in (("train", 8), ("val", 3)):
        for kind in ("images", "masks"):
            (tmp_path / "scenes" / split / kind).mkdir(parents=True)
        for index in range(count):
            labels = np.zeros((24, 32 + index), np.uint8)
            labels[:, 8 + 2 * index :] = 1
            pixels = np.uint8([[255, 0, 0], [0, 0, 255]])[labels]
            labels[0] = 255
            mask = Image.fromarray(labels)
            if index % 2:
                mask.putpalette(list(range(255, -1, -1)) * 3)  # the indices count, not the colours
            Image.fromarray(pixels).save(tmp_path / f"scenes/{split}/images/{index}.BMP")
            mask.save(tmp_path / f"scenes/{split}/masks/{index}.png")
    return [
        *("train", "--dataset", "segmentation", "--data", "scenes", "--n-threads", 0),
        *("--image-size", 32, "--batch-size", 4, "--n-epochs", 3),
    ]


def test_segmentation_learns(cli, scenes):
    Path("scenes/classes.txt").write_text("wall\nsky\n")
    Image.new("L", (5, 5)).save("scenes/val/masks/0.png")
    result = cli.ok(*scenes, "--net-type", "resnet.nets:per_pixel")
    assert "it is 32x24, but its mask is 5x5" in result.err
    assert cli.log()[-1]["val_mean_iou"] > 95
    assert torch.load("checkpoints/latest.pt")["classes"] == ["wall", "sky"]


def test_a_classifier_fine_tunes_into_a_segmentation_network(cli, scenes):
    cli.ok("train", "--depth", 8, "--n-epochs", 1, "--batch-size", 256, "--save", "digits")
    cli.ok(*scenes, "--retrain", "digits", "--reset-classifier", "--n-epochs", 8)
    assert cli.log()[-1]["val_mean_iou"] > 70
    assert "segmentation network" in cli.error("classify", "checkpoints", "scenes/val/images")


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.new("L", (32, 24), 7), "0.png has the label 7, but there are 2 classes"),
        (Image.new("RGB", (32, 24), "red"), "0.png is in colour"),
        (Image.new("I;16", (32, 24), 300), "0.png has the label 300"),
        (None, "0.BMP has no mask"),
    ],
)
def test_bad_masks(cli, scenes, mask, message):
    Path("scenes/val/masks/0.png").unlink()
    if mask:
        mask.save("scenes/val/masks/0.png")
    assert message in cli.error(*scenes, "--n-classes", 2)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("0.jpg", {"quality": 100}),
        ("0.png", {"format": "JPEG"}),
        ("0.webp", {}),
        ("0.tif", {"compression": "jpeg"}),
        ("0.jp2", {"irreversible": True}),
    ],
)
def test_a_lossy_mask_is_refused(cli, scenes, name, how):
    Path("scenes/val/masks/0.png").unlink()
    Image.new("L", (32, 24), 1).save(f"scenes/val/masks/{name}", **how)
    assert f"{name} is in a lossy format" in cli.error(*scenes, "--n-classes", 256)


@pytest.mark.parametrize(
    ("name", "mode", "how"),
    [
        ("0.webp", "L", {"lossless": True, "xmp": b"odd"}),
        ("0.tif", "I", {"compression": "tiff_lzw"}),
        ("0.tif", "F", {}),
        ("0.png", "1", {}),
        ("0.png", "LA", {}),
    ],
)
def test_a_lossless_mask_keeps_its_labels(scenes, name, mode, how):
    labels = np.tri(24, 32, dtype=np.uint8)
    mask = Image.fromarray(labels > 0) if mode == "1" else Image.fromarray(labels).convert(mode)
    Path("scenes/val/masks/0.png").unlink()
    mask.save(f"scenes/val/masks/{name}", **how)
    data = load_data(Options(dataset="segmentation", data="scenes"), None)
    np.testing.assert_array_equal(data.val[0][1].numpy(), labels)


def test_masks_that_were_altered_invent_no_classes(cli, scenes):
    disc = Image.fromarray(np.hypot(*np.ogrid[-120:120, -160:160]) < 100).convert("L")
    Path("scenes/val/masks/0.png").unlink()
    for mask, message in (
        (disc.resize((32, 24), Image.Resampling.BILINEAR), "many shades along its edges"),
        (Image.new("F", (32, 24), 0.5), "values that are not labels"),
        (Image.new("I", (32, 24), 2**31 - 1), "has the label 2147483647"),
    ):
        mask.save("scenes/val/masks/0.tif")
        assert message in cli.error(*scenes)


def test_masks_whose_palettes_were_renumbered_are_refused(cli, scenes):
    for name, colours in (("0", [0, 0, 0, 0, 9, 0, 9, 0, 0]), ("1", [0, 0, 0, 9, 0, 0])):
        mask = Image.fromarray(np.uint8(np.arange(24 * 32).reshape(24, 32) % (len(colours) // 3)))
        mask.putpalette(colours)
        mask.save(f"scenes/val/masks/{name}.png")
    assert "(9, 0, 0) is the label 1 in scenes/val/masks/1.png, but 2" in cli.error(*scenes)


def test_scenes_may_share_masks_and_a_spare_one_is_counted(scenes):
    for kind in ("images", "masks"):
        shutil.copytree(f"scenes/val/{kind}", f"scenes/train/{kind}/day")
    shutil.copytree("scenes/val/images", "scenes/train/images/fog")
    Path("scenes/train/masks/fog").symlink_to("day")
    Path("scenes/val/images/0.BMP").unlink()
    data = load_data(Options(dataset="segmentation", data="scenes"), None)
    assert len(data.train) == 8 + 3 + 3
    assert data.notices == ["passed over 1 mask without an image: scenes/val/masks/0.png"]


def test_setup_resumes_with_the_runs_ignore_label(cli, scenes):
    net = "resnet.nets:per_pixel"
    cli.ok(*scenes, "--net-type", net, "--n-epochs", 1, "--ignore-label", 0)
    assert setup(Options(resume="checkpoints", net_type=net))[1].ignore_index == 0


def test_black_and_white_masks_are_not_taken_for_one_class(cli, scenes):
    for path in Path("scenes").glob("*/masks/*"):
        Image.fromarray(np.uint8(np.asarray(Image.open(path)) > 0) * 255).save(path)
    assert "no label but 0 and the ignore label, 255" in cli.error(*scenes)


def test_augmentation_moves_the_mask_with_the_image():
    torch.manual_seed(0)
    labels = torch.zeros(40, 60, dtype=torch.int64)
    labels[10:, :25] = 1
    image = Image.fromarray(np.uint8(labels * 200 + 50)).convert("RGB")
    for _ in range(20):
        pixels, moved = Letterbox(48, 255, augment=True)(image, tv_tensors.Mask(labels))
        assert (pixels.shape, moved.shape) == ((3, 48, 48), (48, 48))
        assert torch.equal(moved == 255, pixels[0] == 0)
        assert ((moved == 1) != (pixels[0] > 150)).float().mean() < 0.03


@pytest.mark.parametrize(
    "raw",
    [
        "sky\ncafé".encode(),
        "sky \r\ncafé\r\n\r\n".encode("utf-8-sig"),
        "sky\r\ncafé\r\n".encode("utf-16"),
        unicodedata.normalize("NFD", "\nsky\rcafé\r").encode(),
    ],
)
def test_class_lists_as_editors_save_them(tmp_path, raw):
    (tmp_path / "classes.txt").write_bytes(raw)
    assert read_class_list(tmp_path / "classes.txt") == ["sky", "café"]


def test_a_class_list_in_an_unknown_encoding(tmp_path):
    (tmp_path / "classes.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_class_list(tmp_path / "classes.txt")
