"""Loads a user's workflow script."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mokosh.engine import InputError

MODULE = "mokosh_script"  # not the file's own name, which could hide a library such as `random`


def load_build(path: Path) -> Callable[..., Any]:
    """Run the script, and return its `build`. Modules beside it can be imported."""
    if not path.is_file():
        raise InputError(f"there is no script {path}. Give a Python file with a function build().")
    loader = importlib.machinery.SourceFileLoader(MODULE, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(MODULE, path.resolve(), loader=loader)
    assert spec is not None
    module = sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        code = compile(path.read_bytes(), loader.path, "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(f"{path}{line}: this is not Python: {error.args[0]}.") from error
    exec(code, vars(module))
    build: object = getattr(module, "build", None)
    if not callable(build):
        raise InputError(f"{path} has no function build(). Add one that returns a Workflow.")
    return build
