"""Whole training jobs as people run them: public architectures, random weights, random data.

Without a GPU each is built at a toy size, which checks the suite and measures nothing of note.
"""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Call = tuple[tuple[Any, ...], dict[str, Any]]

_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_SHAPES = {  # those fields, and the number of key-value heads
    "tinyllama": (32000, 2048, 5632, 22, 32, 4),
    "1b": (128256, 2048, 8192, 16, 32, 8),
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "32b": (152064, 5120, 27648, 64, 40, 8),
    "moe": (50304, 1024, 768, 12, 16, 4),
    "toy": (1000, 64, 256, 2, 4, 2),
}
_DECODER_LAYERS = ("LlamaDecoderLayer", "Qwen3MoeDecoderLayer")
_TOY_STEPS = 4


@dataclass
class Job:
    model: nn.Module
    calls: Callable[[int], list[Call]]  # the micro-batches of one optimizer step
    loss: Callable[[Any], torch.Tensor]
    blocks: tuple[str, ...]  # the classes that a user would checkpoint or shard
    autocast: bool = False


@dataclass(frozen=True)
class Loop:
    title: str
    build: Callable[[str], Job]  # given the device
    steps: int
    methods: str  # the usual ones, with spaces
    samples: bool = False  # it picks its own training targets at random, so runs drift apart

    def steps_on(self, device: torch.device) -> int:
        return self.steps if device.type == "cuda" else _TOY_STEPS


def _language_model(shape: str, dtype: torch.dtype, lora: bool, device: str) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

    names = [*_FIELDS.split(), "num_key_value_heads"]
    sizes: dict[str, Any] = dict(zip(names, _SHAPES["toy" if device == "cpu" else shape]))
    sizes |= {"use_cache": False, "max_position_embeddings": 2**20}
    if shape == "moe":
        experts = {"num_experts": 32, "num_experts_per_tok": 4}
        width = sizes["intermediate_size"]
        config: Any = Qwen3MoeConfig(**sizes, **experts, moe_intermediate_size=width)
    else:
        config = LlamaConfig(**sizes, tie_word_embeddings=shape == "1b")
    with torch.device(device):
        precision = torch.float32 if device == "cpu" else dtype
        model = AutoModelForCausalLM.from_config(config, dtype=precision)
        if not lora:
            return model
        from peft import LoraConfig, get_peft_model

        options = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        return get_peft_model(model, options, autocast_adapter_dtype=False)


def _tokens(seed: int, rows: int, length: int, device: str) -> torch.Tensor:
    """Few ids are drawn, so that the loss falls, and a lost or late update shows in it."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1000, (rows, length), generator=generator).to(device)


def _language(
    shape: str,
    rows: int,
    length: int | None = None,
    accumulate: int = 1,
    lora: bool = False,
    mixed: bool = False,
) -> Callable[[str], Job]:
    """Without a length, rows have the spread of chat data, and are padded to the longest."""

    def call(device: str, seed: int) -> Call:
        draw = random.Random(seed)
        lengths = [
            length or min(1536, 16 + int(draw.lognormvariate(5.6, 0.6))) for _ in range(rows)
        ]
        if device == "cpu":
            lengths = [32 if length else 2 + each // 16 for each in lengths]
        ids = _tokens(seed, rows, max(lengths), device)
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
        labels = ids.masked_fill(~mask, -100)
        return (), {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    def build(device: str) -> Job:
        return Job(
            _language_model(shape, torch.float32 if mixed else torch.bfloat16, lora, device),
            lambda step: [call(device, step * accumulate + i) for i in range(accumulate)],
            lambda out: out.loss,
            _DECODER_LAYERS,
            mixed,
        )

    return build


class _Preference(nn.Module):
    """A loss that is not cross-entropy: the first half of the rows is preferred to the second."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = self.policy(input_ids=ids).logits[:, :-1].float()
        scores = logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).mean((1, 2))
        chosen, rejected = scores.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean() - 0.1 * chosen.mean()


def _preference(device: str) -> Job:
    length = 32 if device == "cpu" else 1024
    return Job(
        _Preference(_language_model("1b", torch.bfloat16, True, device)),
        lambda step: [((_tokens(step, 8, length, device),), {})],
        lambda loss: loss,
        _DECODER_LAYERS,
    )


def _detection_batch(device: str, step: int) -> list[Call]:
    draw, generator = random.Random(step), torch.Generator(device).manual_seed(step)
    images, targets = [], []
    for _ in range(2 if device == "cpu" else 8):
        size = (3, draw.randint(400, 640), draw.randint(480, 640))
        images.append(torch.rand(size, device=device, generator=generator))
        corners = 200 * torch.rand(draw.randint(1, 12), 2, device=device, generator=generator)
        boxes = torch.cat([corners, corners + draw.randint(40, 190)], 1)
        labels = torch.ones(len(boxes), dtype=torch.long, device=device)
        targets.append({"boxes": boxes, "labels": labels})
    return [((images, targets), {})]


def _detection(device: str) -> Job:
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    toy = {"min_size": 64, "box_batch_size_per_image": 8} if device == "cpu" else {}
    model = fasterrcnn_resnet50_fpn(weights_backbone=None, **toy).to(device)
    calls = functools.partial(_detection_batch, device)
    return Job(model, calls, lambda losses: sum(losses.values()), ("Bottleneck",), autocast=True)


class Stage(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        for width, step in ((inputs, stride), (outputs, 1)):
            self.append(nn.Conv3d(width, outputs, 3, step, 1))
            self.append(nn.InstanceNorm3d(outputs, affine=True))
            self.append(nn.LeakyReLU(inplace=True))


class _UNet3d(nn.Module):
    """The usual network for CT and MRI volumes, with its loss."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([Stage(1, widths[0]), *(Stage(a, b, 2) for a, b in pairs)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.merge = nn.ModuleList(Stage(2 * a, a) for a, _ in pairs[::-1])
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1]):
            x = merge(torch.cat([up(x), skip], 1))
        return F.cross_entropy(self.head(x), labels)


def _volume(device: str) -> Job:
    widths, side = ((4, 8), 16) if device == "cpu" else ((32, 64, 128, 256, 320), 256)
    model = _UNet3d(widths).to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    scan = torch.randn(1, 1, side, side, side, device=device)
    call: Call = (scan, (scan[:, 0] > 0).long()), {}
    return Job(model, lambda step: [call], lambda loss: loss, ("Stage",), autocast=True)


def _slide(device: str) -> Job:
    from torchvision.models import resnet50

    side, dtype = (64, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    model = resnet50().to(device, memory_format=torch.channels_last)
    image = torch.randn(1, 3, side, side, device=device, dtype=dtype)
    call: Call = (image.contiguous(memory_format=torch.channels_last),), {}
    label = torch.zeros(1, dtype=torch.long, device=device)
    loss = functools.partial(F.cross_entropy, target=label)
    return Job(model, lambda step: [call], loss, ("Bottleneck",), autocast=True)


_LIGER = "liger+checkpoint"
_OFFLOAD = f"{_LIGER}+fsdp"
LOOPS = {
    "chat-lora": Loop(
        "1B Llama, LoRA, 8 chat rows of changing length",
        _language("1b", 8, lora=True),
        60,
        f"eager {_LIGER} compile memopt memopt@2GiB cap@3GiB",
    ),
    "chat-full": Loop(
        "1B Llama, all weights, 8 chat rows of changing length",
        _language("1b", 8),
        60,
        f"eager {_LIGER} memopt memopt@3.5GiB",
    ),
    "llama1b": Loop(
        "1B Llama, mixed precision, 4 micro-batches of 4 x 2,048 tokens",
        _language("1b", 4, 2048, accumulate=4, mixed=True),
        5,
        f"eager liger {_LIGER} {_OFFLOAD} compile memopt@8GiB cap@4GiB",
    ),
    "llama8b-lora": Loop(
        "8B Llama, LoRA, 4 x 2,048 tokens",
        _language("8b", 4, 2048, lora=True),
        5,
        f"checkpoint {_LIGER} {_OFFLOAD} memopt@3GiB cap@4GiB",
    ),
    "llama8b": Loop(
        "8B Llama, all weights, 2 micro-batches of 4 x 4,096 tokens",
        _language("8b", 4, 4096, accumulate=2),
        4,
        f"{_LIGER} {_OFFLOAD} cap@72GiB cap@8GiB",
    ),
    "llama32b-lora": Loop(
        "32B Llama, LoRA, 4 x 2,048 tokens",
        _language("32b", 4, 2048, lora=True),
        4,
        f"{_LIGER} cap@8GiB",
    ),
    "long": Loop(
        "1B Llama, all weights, 65,536 tokens",
        _language("1b", 1, 65536),
        4,
        f"{_LIGER} memopt@9GiB cap@4GiB",
    ),
    "longer": Loop(
        "8B Llama, LoRA, 131,072 tokens",
        _language("8b", 1, 131072, lora=True),
        3,
        f"{_LIGER} cap@12GiB",
    ),
    "moe": Loop(
        "1B mixture of experts, 8 x 2,048 tokens",
        _language("moe", 8, 2048),
        8,
        f"eager liger {_LIGER} memopt@3GiB",
    ),
    "preference": Loop(
        "1B Llama, LoRA, a preference loss on 8 x 1,024 tokens",
        _preference,
        8,
        "eager checkpoint memopt@2.5GiB",
    ),
    "detection": Loop(
        "Faster R-CNN, 8 images of changing sizes",
        _detection,
        40,
        "eager checkpoint memopt",
        samples=True,
    ),
    "volume": Loop(
        "3D U-Net, one scan of 256 x 256 x 256",
        _volume,
        6,
        "eager checkpoint compile memopt memopt@min",
    ),
    "slide": Loop(
        "ResNet-50, one image of 8,192 x 8,192",
        _slide,
        6,
        "eager checkpoint memopt@min",
    ),
    "demo": Loop(
        "1.1B Llama, all weights, 4 x 1,024 tokens",
        _language("tinyllama", 4, 1024),
        6,
        "eager cap@1.5GiB",
    ),
}
