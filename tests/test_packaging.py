import importlib
import pathlib
import tomllib

import pytest

ROOT = pathlib.Path(__file__).parents[1]


def test_the_wheel_lists_every_package():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = {
        ".".join((name, *path.parent.relative_to(ROOT / folder).parts))
        for name, folder in setuptools["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert packages == set(setuptools["packages"])


@pytest.mark.parametrize("name", ["mxfp.rope", "mxfp.attention"])
def test_subpackages_import_from_a_checkout(name):
    assert importlib.import_module(name).__name__ == name
