"""The models that `memopt profile` knows by name."""

import difflib
import importlib
import inspect
import re
from typing import NamedTuple

from torch import nn

from .. import resnet
from ..resnet.factory import call_factory

FORMS = (
    "a built-in (resnet50, preresnet200, cifar-resnet110, cifar-preresnet1001 and other depths), "
    "torchvision:NAME, timm:NAME or package.module:factory"
)
_BUILT_IN = re.compile(r"(cifar[-_]?)?(resnet|preresnet)[-_]?(\d+)")


class Named(NamedTuple):
    model: nn.Module
    image_size: int = 224


def names_a_model(word: str) -> bool:
    return ":" in word or _BUILT_IN.fullmatch(word.lower()) is not None


def build(name: str) -> Named:
    """With fresh weights: nothing is downloaded."""
    source, colon, member = name.partition(":")
    if match := _BUILT_IN.fullmatch(name.lower()):
        model = resnet.build(match[2], "cifar10" if match[1] else "imagenet", int(match[3]))
        return Named(model, 32 if match[1] else 224)
    if not (colon and source and member):
        raise ValueError(f"Unknown model {name!r}. Give {FORMS}.")
    if source not in ("torchvision", "timm"):
        return Named(call_factory(name))
    try:
        library = importlib.import_module(
            "torchvision.models" if source == "torchvision" else source
        )
    except ImportError as error:
        raise ImportError(f"{name} needs {source}: pip install {source}") from error
    if member.partition(".")[0] not in (known := library.list_models()):
        close = difflib.get_close_matches(member, known)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ValueError(f"{source} has no model {member!r}.{hint}")
    if source == "timm":
        try:
            model = library.create_model(member)
        except RuntimeError as error:  # an unknown tag after the dot
            raise ValueError(f"timm cannot make {member!r}: {error}") from error
        return Named(model, model.default_cfg.get("input_size", (224,))[-1])
    builder = library.get_model_builder(member)
    backbone = "weights_backbone" in inspect.signature(builder).parameters
    return Named(builder(**{"weights_backbone": None} if backbone else {}))
