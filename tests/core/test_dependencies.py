"""Each distribution declares what it imports."""

import ast
import sys
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = Path(__file__).parents[2] / "packages"
DISTRIBUTION_OF = {
    "PIL": "pillow",
    "markdown_it": "markdown-it-py",
    "xllm": "xllm-core",
    "yaml": "pyyaml",
}
ON_NO_INDEX = {"torch-mlu", "torch-mlu-ops"}


def imported_modules(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", sorted(PACKAGES.glob("xllm-*")), ids=lambda path: path.name)
def test_every_import_is_declared(package):
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    extras = project.get("optional-dependencies", {}).values()
    requirements = [*project["dependencies"], *(line for extra in extras for line in extra)]
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}

    sources = package.glob("src/**/*.py")
    modules = {module for source in sources for module in imported_modules(source)}
    third_party = modules - sys.stdlib_module_names
    imported = {canonicalize_name(DISTRIBUTION_OF.get(module, module)) for module in third_party}

    assert imported - declared - ON_NO_INDEX - {project["name"]} == set()
