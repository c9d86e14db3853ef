"""What steers a module's next call, apart from its tensors: plain attributes, and randomness."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

Attributes = tuple[tuple[nn.Module, str, Any], ...]
RandomStates = dict[Any, Any]  # by generator

_PLAIN = {bool, int, float, str, type(None)}
_GENERATORS = {torch.Generator, np.random.Generator, np.random.RandomState, random.Random}


def plain_attributes(model: nn.Module) -> Attributes:
    """Such as `training`, a dropout rate or a count of calls."""
    return tuple(
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) in _PLAIN
    )


def random_states(model: nn.Module) -> RandomStates:
    """Of PyTorch's, NumPy's and Python's own generators, and of those that the model holds."""
    held = [v for m in model.modules() for v in vars(m).values() if type(v) in _GENERATORS]
    generators = (torch.default_generator, *torch.cuda.default_generators, np.random, random, *held)
    return {generator: _state_of(generator) for generator in generators}


def moved_on(states: RandomStates) -> RandomStates:
    """The part of `states` whose generators have been drawn from since."""
    return {each: old for each, old in states.items() if _state_of(each) != old}


def rewind(states: RandomStates) -> None:
    for generator, state in states.items():
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = pickle.loads(state)
        elif hasattr(generator, "set_state"):
            generator.set_state(pickle.loads(state))
        else:
            generator.setstate(state)


def _state_of(generator: Any) -> Any:
    """In a form that compares with ==, which arrays do not."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state(legacy=False))
    return generator.getstate()


@contextlib.contextmanager
def revisiting(model: nn.Module, attributes: Attributes, states: RandomStates) -> Iterator[None]:
    """Go back to these attributes and random states, and afterwards return to the present."""
    present = random_states(model) | {generator: _state_of(generator) for generator in states}
    scopes = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        rewind(states)
        for module, name, value in attributes:
            vars(module)[name] = value
        yield
    finally:
        rewind(moved_on(present))
        for scope, old in scopes:
            for name in scope.keys() - old.keys():
                del scope[name]
            scope.update(old)
