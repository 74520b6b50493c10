"""Imports point one way, and the public surface changes only on purpose."""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys

from helpers import ROOT

import streampca
from streampca._cli.settings import COMMANDS

LAYERS = [
    *(
        "_version",
        "_secrets",
        "_errors",
        "_options",
        "_debugging",
        "_math",
        "_kernels",
        "_locations",
        "_fetch",
        "_run",
        "_matrix",
    ),
    *(
        "_solvers",
        "_labels",
        "_store",
        "_display",
        "_models",
        "_api",
        "_methods",
        "_sources",
        "sklearn",
        "_cli",
    ),
    *("__main__", "__init__"),
]
FIRST_TO_USE = {"zarr": "_locations", "dask": "_run", "distributed": "_run", "xarray": "_labels"}


def imports():
    """Yield each layer with each module that it imports."""
    for file in (ROOT / "streampca").rglob("*.py"):
        layer = file.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_downward():
    for layer, module in imports():
        package, *inside = module.split(".")
        needed = inside[0] if package == "streampca" else FIRST_TO_USE.get(package, LAYERS[0])
        is_text_parser = module == "dask.utils.parse_bytes"
        assert is_text_parser or LAYERS.index(needed) <= LAYERS.index(layer), (layer, module)


def test_other_libraries_are_used_through_public_modules():
    for layer, module in imports():
        assert module.startswith("streampca") or "._" not in module, (layer, module)


def test_only_the_planner_makes_or_changes_a_plan():
    making = re.compile(r"\bPlan\(|replace\(\s*(plan|self\.plan|job\.plan)\b")
    files = (ROOT / "streampca").rglob("*.py")
    found = {file.name for file in files if making.search(file.read_text(encoding="utf-8"))}
    assert found == {"planner.py", "replanning.py", "checkpoint_formats.py"}


def test_help_loads_nothing_heavy():
    code = "import sys, streampca._cli.main as m; m.parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "dask", "xarray", "zarr"} & set(loaded)


def surface():
    def described(name, item):
        if not inspect.isfunction(item):
            return name
        parameters = inspect.signature(item).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters]
        return f"{name}{inspect.Signature(bare)}"

    for name in streampca.__all__:
        yield described(name, getattr(streampca, name))
    yield from (f"Plan.{f.name}" for f in dataclasses.fields(streampca.Plan) if f.name[0] != "_")
    exports = (getattr(streampca, name) for name in streampca.__all__)
    for kind in (x for x in exports if inspect.isclass(x) and not issubclass(x, Exception)):
        for name in (name for name in dir(kind) if not name.startswith("_")):
            yield described(f"{kind.__name__}.{name}", getattr(kind, name))
    yield described("sklearn.PCA", streampca.sklearn.PCA.__init__)
    yield described("sklearn.TruncatedSVD", streampca.sklearn.TruncatedSVD.__init__)
    for name, command in COMMANDS.items():
        yield f"streampca {name} {' '.join(command.positional)}: {' '.join(command.optional)}"


def test_the_public_surface_is_the_recorded_one():
    """Add to the record freely. Whatever leaves it breaks users' programs."""
    assert list(surface()) == (ROOT / "tests/golden/surface.txt").read_text().splitlines()
