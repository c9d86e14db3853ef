"""The packages of the `train` extra, which are imported only where they are used."""

from importlib.util import find_spec

from ..errors import MissingPackage

_DISTRIBUTIONS = {"sklearn": "scikit-learn"}


def require(purpose: str, *modules: str) -> None:
    missing = [_DISTRIBUTIONS.get(name, name) for name in modules if find_spec(name) is None]
    if missing:
        raise MissingPackage(
            f"{purpose} needs {' and '.join(missing)}: pip install 'memopt[train]'"
        )
