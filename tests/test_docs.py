"""Executes the examples in the docs and in docstrings."""

import ast
import doctest
import importlib
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

import mxfp
from examples.route_table import route_table
from tests.support import hardware

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NAMES = {"jax": jax, "jnp": jnp, "mxfp": mxfp}
PACKAGES = ["mxfp", "mxfp.optim", "mxfp.rope", "mxfp.attention"]
SOURCES = sorted(p for name in ("mxfp", "rope", "attention") for p in (ROOT / name).rglob("*.py"))


@pytest.fixture(autouse=True)
def default_settings():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize(
    "page",
    [p if p.name == "README.md" else pytest.param(p, marks=pytest.mark.slow) for p in PAGES],
    ids=lambda page: page.name,
)
def test_page(page):
    results = doctest.testfile(str(page), module_relative=False, globs=NAMES, encoding="utf-8")
    assert not results.failed
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists()


@pytest.mark.slow
def test_docstrings():
    """They are read from the source, since doctest's finder goes by `__module__`."""
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner()
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, kinds) and (text := ast.get_docstring(node)):
                name, line = getattr(node, "name", path.stem), node.body[0].lineno - 1
                runner.run(parser.get_doctest(text, NAMES, name, str(path), line))
    assert runner.tries > 0
    assert not runner.failures


@hardware.needs_kernels
def test_the_route_table_is_current():
    assert route_table() in (ROOT / "docs/backends.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_an_example_and_a_line_in_the_manual(package):
    module, page = importlib.import_module(package), (ROOT / "docs/api.md").read_text("utf-8")
    for name in module.__all__:
        assert ">>>" in (module if name.isupper() else getattr(module, name)).__doc__, name
        assert re.search(rf"`{name}[`(]", page), name


@pytest.mark.parametrize("name", ["formats", "training", "attention", "calibration"])
def test_a_notebook_is_saved_with_clean_outputs(name):
    cells = json.loads((ROOT / f"examples/{name}.ipynb").read_bytes())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
