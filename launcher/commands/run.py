"""mokosh run"""

import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mokosh.engine import InputError, RunFolder, Workflow
from mokosh.engine.runs import LOG, RESULT
from mokosh.engine.storage import to_json, write_file

from ..config import resolve
from ..dot import to_dot
from ..logs import Logs, logging_to_terminal
from ..progress import showing_progress
from ..script import load_build
from .devices import device_from


def execute(args: Namespace) -> None:
    with logging_to_terminal(args.log_id, quiet=args.dump_config) as logs:
        script = Path(args.script)
        build = load_build(script)
        config = resolve(build, args.settings)
        if args.dump_config:
            print(to_json(config, indent=2))
            return

        def checked() -> Workflow:
            workflow = build(**config)
            if not isinstance(workflow, Workflow):
                raise InputError(f"build() in {script} must return a Workflow, not {workflow!r}.")
            return workflow

        run_workflow(args, logs, script.stem, config, checked)


def run_workflow(
    args: Namespace, logs: Logs, name: str, config: Mapping[str, Any], build: Callable[[], Workflow]
) -> None:
    """Build a workflow and run it, with the options that `run` and `train` share."""
    if log_file := _log_file(args):
        logs.add_file(log_file)
    for file in filter(None, (args.result_file, args.workflow_graph)):
        _require_writable(Path(file))
    folder = RunFolder(args.out, name=name, config=config, overwrite=args.overwrite)
    device = device_from(args)

    workflow = build()
    workflow.prepare(backend=device, seed=args.seed, out=folder, fallback=not args.no_fallback)
    logs.add_file(folder.path / LOG, last=True)
    workflow.log.info("run folder: %s", folder.path)
    if args.workflow_graph:
        write_file(Path(args.workflow_graph), to_dot(workflow).encode())

    with showing_progress(workflow):
        results = workflow.run()
    for path in [folder.path / RESULT, *filter(None, [args.result_file])]:
        write_file(Path(path), f"{to_json(results, indent=2)}\n".encode())
    if args.timings:
        for unit, (runs, seconds) in workflow.timings().items():
            print(f"{unit:<32} {runs:>10,} runs {seconds:>10.3f} s")


def _log_file(args: Namespace) -> Path | None:
    if not args.log_file:
        if args.log_file_pid:
            raise InputError("--log-file-pid changes the name of a log file. Add --log-file FILE.")
        return None
    path = Path(args.log_file)
    return path.parent / f"{path.stem}.{os.getpid()}{path.suffix}" if args.log_file_pid else path


def _require_writable(path: Path) -> None:
    """Better to hear of it now than after the training."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if nearest.is_dir() == (nearest is path) or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write a file at {path}. Choose another place.")
