"""The wheel, the name `kernels`, and machines that lack Triton."""

import email
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parent.parent


def python(code, cwd, path=(), flags=()):
    """What the code prints, in an interpreter that has nothing of this one's import path."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *flags, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The wheel's contents, built as for a release: by way of the source distribution."""
    source, dist, site = (tmp_path_factory.mktemp(name) for name in ("source", "dist", "site"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in ("memopt", "kernels"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, source]
    done = subprocess.run(command, cwd=dist, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (wheel,) = dist.glob("memopt-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(site)
    return site


def test_the_bare_name_hands_over_to_an_installed_package(tmp_path):
    theirs = tmp_path / "kernels"
    theirs.mkdir()
    (theirs / "__init__.py").write_text("from .copy import OWNER\n__version__ = '9.9'\n")
    (theirs / "copy.py").write_text("OWNER = 'theirs'\n")  # memopt has a module of this name too
    code = "import kernels.copy; print(kernels.__version__, kernels.OWNER, kernels.copy.OWNER)"
    assert python(code, ROOT, [tmp_path], ["-S"]) == ["9.9", "theirs", "theirs"]


def test_the_bare_name_is_version_0_with_none_installed():
    assert python("import kernels; print(kernels.__version__)", ROOT, flags=["-S"]) == ["0"]


def test_the_wheel_has_every_file_and_no_bare_kernels(unpacked):
    def files(folder):
        found = (p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
        return {path.relative_to(folder) for path in found}

    assert {path.name.partition("-")[0] for path in unpacked.iterdir()} == {"memopt"}
    kernels = {"kernels" / path for path in files(ROOT / "kernels")}
    assert files(unpacked / "memopt") == files(ROOT / "memopt") | kernels


def test_the_wheel_leaves_triton_to_torch_and_python_3_15_out(unpacked):
    (path,) = unpacked.glob("*.dist-info/METADATA")
    metadata = email.message_from_bytes(path.read_bytes())
    assert not [each for each in metadata.get_all("Requires-Dist") if "triton" in each]
    pythons = SpecifierSet(metadata["Requires-Python"])
    assert list(pythons.filter(["3.10", "3.11", "3.14.9", "3.15"])) == ["3.11", "3.14.9"]


def test_the_kernels_import_from_the_wheel(unpacked, tmp_path):
    pytest.importorskip("triton")
    code = """
        import importlib, pkgutil, memopt.kernels
        for found in pkgutil.iter_modules(memopt.kernels.__path__, "memopt.kernels."):
            print(importlib.import_module(found.name).__file__)
    """
    expected = {path.name for path in (ROOT / "kernels").glob("*.py")} - {"__init__.py"}
    assert set(python(code, tmp_path, [unpacked])) == {
        str(unpacked / "memopt" / "kernels" / name) for name in expected
    }


def test_the_wheel_loads_resnet_late_and_runs_without_triton_or_any_extra(unpacked, tmp_path):
    """A name that maps to None in `sys.modules` can be neither found nor imported."""
    code = """
        import contextlib, copy, io, runpy, sys
        sys.modules.update(dict.fromkeys(["triton", "rich", "torchvision", "sklearn"]))
        sys.modules.update(dict.fromkeys(["safetensors", "PIL"]))
        import torch, memopt
        from torch import nn

        loaded = lambda: [name in sys.modules for name in ("memopt.resnet", "memopt.cli")]
        assert loaded() == [False, False] and "resnet" in dir(memopt)
        resnet, _ = memopt.resnet.setup(memopt.resnet.Options(dataset="cifar10"))
        assert resnet.fc.out_features == 10
        assert loaded() == [True, False] and not hasattr(memopt, "resnets")

        sys.argv[1:] = ["train"]
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            try:
                runpy.run_module("memopt", run_name="__main__")
            except SystemExit as stop:
                print(stop.code)
        assert "needs torchvision and rich: pip install 'memopt[train]'" in complaint.getvalue()

        device = "cuda" if torch.cuda.is_available() else "cpu"
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        eager = nn.Sequential(*layers).to(device, torch.float64)
        model = memopt.optimize(copy.deepcopy(eager))
        x = torch.randn(4, 3, 10, 10, dtype=torch.float64, device=device)
        for each in (eager, model):
            each(x).square().sum().backward()
        for ours, theirs in zip(model.parameters(), eager.parameters()):
            torch.testing.assert_close(ours.grad, theirs.grad)
        assert memopt.copy_(torch.empty(4, device=device), torch.arange(4)).sum() == 6

        report = memopt.profile(eager.float(), x.shape)
        report.save("report.html")
        assert "measured peak" in str(report)
        try:
            memopt.optimize(eager, kernels="triton")
        except ValueError as error:
            print("needs Triton" in str(error))
        status = memopt.status(model)
        print(status.planned_calls, status.eager_calls, memopt.__file__)
    """
    printed = python(code, tmp_path, [unpacked])
    assert printed == ["1", "True", "1", "{}", str(unpacked / "memopt" / "__init__.py")]
