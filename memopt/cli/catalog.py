"""The models that `memopt profile` knows by name."""

import difflib
import importlib
import inspect
import re

from torch import nn

from .. import resnet
from ..errors import BadInput, MissingPackage
from ..resnet.user_code import call_factory

FORMS = (
    "a built-in (resnet50, preresnet200, cifar-resnet110, cifar-preresnet1001 and other depths), "
    "hf:NAME_OR_FOLDER, torchvision:NAME, timm:NAME or package.module:factory"
)
_LIBRARIES = {"torchvision": "torchvision.models", "timm": "timm"}
_BUILT_IN = re.compile(r"(cifar[-_]?)?(resnet|preresnet)[-_]?(\d+)")
_USUAL_SIDE = 224


def names_a_model(word: str) -> bool:
    return ":" in word or _BUILT_IN.fullmatch(word.lower()) is not None


def build(name: str) -> tuple[nn.Module, int]:
    """The model, with fresh weights, and the usual side of its images. Nothing is downloaded."""
    source, colon, member = name.partition(":")
    if match := _BUILT_IN.fullmatch(name.lower()):
        model = resnet.build(match[2], "cifar10" if match[1] else "imagenet", int(match[3]))
        return model, 32 if match[1] else _USUAL_SIDE
    if not (colon and source and member):
        raise BadInput(f"Unknown model {name!r}. Give {FORMS}.")
    if source not in _LIBRARIES:
        return call_factory(name), _USUAL_SIDE
    try:
        library = importlib.import_module(_LIBRARIES[source])
    except ImportError as error:
        raise MissingPackage(f"{name} needs {source}: pip install {source}") from error
    untagged = member.partition(".")[0] if source == "timm" else member
    if untagged not in (known := library.list_models()):
        close = difflib.get_close_matches(member, known)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        hint += f" {_LIBRARIES[source]}.list_models() lists all {len(known)}, such as resnet50."
        raise BadInput(f"{source} has no model {member!r}.{hint}")
    if source == "timm":
        try:
            model = library.create_model(member)
        except RuntimeError as error:  # an unknown tag after the dot
            raise BadInput(f"timm cannot make {member!r}: {error}") from error
        return model, model.default_cfg.get("input_size", (_USUAL_SIDE,))[-1]
    builder = library.get_model_builder(member)
    backbone = "weights_backbone" in inspect.signature(builder).parameters
    return builder(**{"weights_backbone": None} if backbone else {}), _USUAL_SIDE
