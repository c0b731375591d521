"""The shape of the project: layers, dependencies and docs."""

import ast
import graphlib
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import write_keys

import grounding

ROOT = Path(__file__).parents[1]
LAYERS = {
    "grounding_datasets": "datasets",
    "grounding_encoders": "encoders",
    "grounding_eval": "eval",
    "grounding": ".",
}
FOLDERS = ["config", "records", "run_folder", "distributed", "model", "objectives", "data", "inference", "training"]
FOLDERS += ["analysis", "reporting", "study", "terminal", "cli", "__main__"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def imports():
    """Each module's imports, those inside functions too."""
    paths = {
        ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(".__init__"): path
        for package, folder in LAYERS.items()
        for path in (ROOT / folder / package).rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {module: set(imported(path)) for module, path in paths.items()}


def test_there_is_no_import_cycle(imports):
    assert "grounding.training.loop" in graphlib.TopologicalSorter(imports).static_order()


def test_no_package_imports_a_higher_one(imports):
    order = list(LAYERS)
    for module, names in imports.items():
        higher = order[order.index(module.partition(".")[0]) + 1 :]
        assert not [name for name in names if name.partition(".")[0] in higher], module


def test_no_folder_of_the_top_package_imports_a_higher_one(imports):
    def place(module):
        return FOLDERS.index(module.split(".")[1])

    inner = {module: names for module, names in imports.items() if module.startswith("grounding.")}
    for module, names in inner.items():
        assert not [name for name in names if name in inner and place(name) > place(module)], module


def test_no_module_at_the_top_shares_a_public_name():
    assert not set(FOLDERS) & set(grounding.__all__)


def test_the_dependencies_are_those_imported_and_have_lower_bounds(imports):
    def normal(name):
        return name.lower().replace("-", "_")

    outside = {name.partition(".")[0] for names in imports.values() for name in names}
    outside -= {*LAYERS, *sys.stdlib_module_names, *PROJECT["optional-dependencies"]}
    providers = packages_distributions()
    declared = dict(requirement.split(">=") for requirement in PROJECT["dependencies"])
    loaded_by_others = {"sentencepiece", "protobuf", "torchvision"}
    assert {normal(providers[name][0]) for name in outside} | loaded_by_others == set(map(normal, declared))


def test_the_page_of_config_keys_is_the_schemas():
    assert write_keys.page() == write_keys.PAGE.read_text(), "Run python docs/write_keys.py"


def test_every_public_name_is_documented():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in grounding.__all__ if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert page.read_text().startswith("# ")
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
