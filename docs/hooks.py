"""Gives MkDocs what lies outside this folder: the README, the notebooks and the docstrings."""

import pathlib
import re
import shutil
import tempfile
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parents[1]
PACKAGES = {
    "mxfp": "mxfp",
    "mxfp.optim": "mxfp/optim",
    "mxfp.rope": "rope",
    "mxfp.attention": "attention",
}
_installed = tempfile.TemporaryDirectory()


class FenceExamples(griffe.Extension):
    """Markdown would read a bare `>>>` as three nested quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value
            )


@event_priority(100)  # Before mkdocstrings reads its paths.
def on_config(config: MkDocsConfig) -> None:
    """Lays the source out as it is installed, with rope and attention inside mxfp."""
    for package, folder in PACKAGES.items():
        place = pathlib.Path(_installed.name, *package.split("."))
        shutil.copytree(ROOT / folder, place, dirs_exist_ok=True)
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [_installed.name]


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in [ROOT / "LICENSE", *ROOT.glob("examples/*.ipynb")]:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    for package in PACKAGES:
        page = f"# `{package}`\n\n::: {package}"
        files.append(File.generated(config, f"reference/{package}.md", content=page))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """The links are written for the repository, where the pages lie one folder down."""
    return re.sub(r"\]\((docs|\.\.)/", "](", markdown)
