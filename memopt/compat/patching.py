"""Change something of PyTorch's for a moment, or for good."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def wrap(kind: type, name: str, handler: Callable[..., Any]) -> None:
    """For good. The handler gets the method as it was, and then that method's arguments."""
    stock = getattr(kind, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return handler(stock, *args, **kwargs)

    setattr(kind, name, method)
