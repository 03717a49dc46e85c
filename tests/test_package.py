"""The package: what `import mokosh` gives, what it declares, and each way of installing it."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from source_tree import PARTS, Source
from support import ROOT, idx_files, write_folder

import mokosh
from mokosh.engine import InputError
from mokosh.engine.extras import EXTRAS, require

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
FOR_DEVELOPERS = {"docs", "examples", "lint", "peers", "test"}
PROVIDERS = {
    "bson": "pymongo",
    "cuda": "cuda-bindings",
    "pycuda": "pycuda",
    "dask": "distributed",  # which requires the one version of it that fits
}
"""The distribution that answers for a module, where the installed ones may not tell."""


def python(*args, program=sys.executable, **options):
    done = subprocess.run([program, *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_import_mokosh_loads_no_library_until_a_part_is_named():
    code = """if True:
        import sys, mokosh
        assert not {"numpy", "mokosh.engine"} & set(sys.modules)
        assert {"engine", "kernels", "loaders", "units", "launcher"} <= set(dir(mokosh))
        assert not hasattr(mokosh, "unit")
        assert mokosh.engine.Array and "mokosh.units" not in sys.modules
        print(*(getattr(mokosh, name).__name__ for name in sys.argv[1:]), mokosh.__version__)
    """
    *names, version = python("-c", code, *PARTS).split()
    assert names == [f"mokosh.{part}" for part in PARTS]
    assert python("-m", "mokosh.launcher", "--version") == f"mokosh {version}"


def third_party_imports(source):
    """(place, top-level module) of statements, and of `require` and `import_module` with text."""
    for module in source:
        found = [(node, origin) for node, origin, _, _ in module.imports]
        for node in module.nodes:
            if isinstance(node, ast.Call) and node.args:
                first = node.args[0]
                first = first.values[0] if isinstance(first, ast.JoinedStr) else first
                loads = ast.unparse(node.func).rpartition(".")[2] in ("require", "import_module")
                if loads and isinstance(first, ast.Constant) and isinstance(first.value, str):
                    found.append((node, first.value))
        for node, name in found:
            if (top := name.partition(".")[0]) not in ("", "mokosh", *sys.stdlib_module_names):
                yield module.at(node), top


def undeclared(source):
    extras = PROJECT["optional-dependencies"]
    lines = [line for name in extras.keys() - FOR_DEVELOPERS for line in extras[name]]
    declared = {canonicalize_name(Requirement(x).name) for x in PROJECT["dependencies"] + lines}
    providers = packages_distributions() | {key: [x] for key, x in PROVIDERS.items()}
    return [
        f"{place}: {name}"
        for place, name in third_party_imports(source)
        if not declared & {canonicalize_name(x) for x in providers.get(name, [name])}
    ]


def test_every_library_that_the_source_imports_is_declared():
    assert undeclared(Source(ROOT)) == []


def test_an_undeclared_library_is_found():
    Path("engine").mkdir()
    Path("engine/a.py").write_text(
        "import json, numpy.linalg, PIL\ndef f(): import pytest\nrequire(f'yaml.{x}', '', '')"
    )
    assert undeclared(Source(".")) == ["engine/a.py:2: pytest", "engine/a.py:3: yaml"]


def test_a_missing_library_gets_the_command_that_installs_its_extra(monkeypatch):
    extras = PROJECT["optional-dependencies"]
    assert {name: extras[name] for name in extras.keys() - FOR_DEVELOPERS} == EXTRAS
    monkeypatch.setitem(sys.modules, "orjson", None)
    with pytest.raises(InputError, match="serving needs Mokosh's `web` extra") as caught:
        require("orjson", "web", "serving")
    assert str(caught.value).endswith('pip install "orjson>=3.10" "twisted>=25.5"')


def test_nothing_leads_to_the_other_project_that_is_called_mokosh():
    folders = [*PARTS, "package", "docs", "examples", "benchmarks"]
    files = [x for name in folders for x in (ROOT / name).rglob("*") if x.suffix in (".py", ".md")]
    by_name = re.compile(r"""\bpip3? install( -\S+)* ["']?mokosh(?![\w/])|\bmokosh\[""")
    for file in [*files, ROOT / "README.md", ROOT / "pyproject.toml"]:
        assert not by_name.search(file.read_text("utf-8")), file


@pytest.fixture
def clone(tmp_path):
    """It has the name that git would give it, and what a build of an earlier version left."""
    copy = tmp_path / "mokosh"
    for name in (*PARTS, "package", ".typing"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    write_folder(copy / "build/lib/mokosh/engine", {"since_removed.py": b""})
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("way", ["editable", "wheel", "git", "sdist", "editable without links"])
def test_installed_it_has_its_version_and_trains(way, clone, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("env")
    folders = sysconfig.get_paths("venv", {"base": str(tmp_path / "env")})
    site, program = Path(folders["purelib"]), shutil.which("python", path=folders["scripts"])
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # but not its .pth files

    def pip(command, *args):
        offline = ["--no-deps", "--no-build-isolation", "--no-index"]
        python("-m", "pip", command, *offline, *args, program=program)

    if way == "wheel":
        pip("wheel", clone)
        requirement = [*Path().glob(f"mokosh_engine-{mokosh.__version__}-*.whl")]
    elif way == "git":
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
            subprocess.run([*git, *args], check=True)
        requirement = [f"git+{clone.as_uri()}"]
    elif way == "sdist":
        python("-c", "import setuptools.build_meta as b; b.build_sdist('..')", cwd=clone)
        requirement = [*Path().glob("*.tar.gz")]
    else:
        requirement = ["-e", clone]
        if way == "editable without links":
            shutil.rmtree(clone / ".typing")
    pip("install", "--ignore-installed", *requirement)

    code = (
        "import importlib.metadata, mokosh; print(importlib.metadata.version('mokosh-engine'), "
        "mokosh.__version__, mokosh.units.__file__)"
    )
    home = clone if way.startswith("editable") else site / "mokosh"
    places = [clone] if way == "editable without links" else [clone, clone.parent]
    for place in places:
        listed, own, file = python("-c", code, program=program, cwd=place).split(maxsplit=2)
        assert listed == own == mokosh.__version__
        assert os.path.samefile(file, home / "units/__init__.py")
    assert all(files_in(home / part) == files_in(ROOT / part) for part in PARTS)

    write_folder("data", idx_files())
    job = ["run", ROOT / "examples/fashion.py", "data=data", "lr=0.1", "epochs=4"]
    output = python(*job, program=shutil.which("mokosh", path=folders["scripts"]))
    assert re.search(r"^test .* accuracy 100\.00%", output, re.M)


def files_in(folder):
    return {x.relative_to(folder) for x in folder.rglob("*.*") if x.suffix != ".pyc"}
