"""mokosh run"""

import logging
import os
from argparse import Namespace
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mokosh.engine import InputError, RunFolder, Workflow
from mokosh.engine.display.dot import to_dot
from mokosh.engine.runs.files import to_json, write_file
from mokosh.engine.runs.folder import LOG, MARKER, read_marker
from mokosh.engine.workflow.run import run_of

from ...arguments import device_from
from ...logs import Logs, logging_to_terminal
from ...mongo import MongoLog
from ...reports.profile import profile_of
from ...reports.review import reviewing
from ...reports.summaries import origin_of
from ...run_spec import RunSpec, spec_for
from ...search.planning import workflow_for
from ..interactive import run_at_prompt
from ..progress import showing_progress

if TYPE_CHECKING:
    from ...cluster.master import Master
    from ...serving.pages.status_page import StatusPage

MASTERS_OPTIONS = (
    *("slave_launch_transform", "respawn", "wait_for", "sync_steps", "deterministic", "shards"),
    *("outer_lr", "outer_momentum", "inner_lr_factor", "job_timeout", "slave_death_probability"),
)


def execute(args: Namespace) -> None:
    """Run, resume or test a workflow; or with --master-address, be a slave."""
    dumping = getattr(args, "dump_config", False)
    with logging_to_terminal(args.log_id, quiet=dumping) as logs:
        if args.master_address:
            _serve(args, logs)
        if args.log_mongo and not dumping:
            logs.database = MongoLog(args.log_mongo, logs.log_id)
            logging.getLogger("mokosh").info("log id: %s", logs.log_id)
        spec = spec_for(args, _tested_config(args))
        if dumping:
            print(to_json(spec.config, indent=2))
        else:
            _run(args, logs, spec)


def _serve(args: Namespace, logs: Logs) -> None:
    from ...cluster.slave import serve

    if _is_master(args):
        raise InputError("--master-address makes a slave, which can have no slaves of its own.")
    if log_file := _log_file(args):
        logs.add_file(log_file)
    if args.log_mongo:
        logging.getLogger("mokosh").warning("--log-mongo is for the master, which copies this log.")
    serve(args)


def _is_master(args: Namespace) -> bool:
    starts = args.workers is not None or args.nodes or args.slurm_nodes or args.yarn_nodes
    return bool(starts or args.listen_address or args.scheduler)


def _master(args: Namespace, logs: Logs) -> "Master | None":
    if _is_master(args):
        from ...cluster.master import Master

        return Master(args, logs)
    for name in MASTERS_OPTIONS:
        if getattr(args, name):
            raise InputError(f"--{name.replace('_', '-')} is for a master. Add --workers N, say.")
    return None


def _status_page(args: Namespace) -> "StatusPage | None":
    if (args.web_status or args.interactive) and (args.test or args.dry_run):
        raise InputError("--web-status and --interactive are not for --test or --dry-run.")
    if not args.web_status:
        if args.port is not None:
            raise InputError("--web-port is for the status page. Add --web-status.")
        return None
    from ...serving.access import Access

    access = Access.from_options(args)
    from ...serving.pages.status_page import StatusPage

    return StatusPage(access, args.port)


def _run(args: Namespace, logs: Logs, spec: RunSpec) -> None:
    if log_file := _log_file(args):
        logs.add_file(log_file)
    for file in filter(None, (args.result_file, args.workflow_graph)):
        _require_writable(Path(file))
    if args.test and (args.dry_run or args.resume):
        raise InputError(
            "--test goes with neither --resume nor --dry-run. Leave the other option out."
        )
    options: dict[str, Any] = {"seed": _seed_of(args), "fallback": not args.no_fallback}
    if args.eager:
        if _is_master(args) or args.optimize or args.ensemble or args.folds:
            raise InputError("--eager is for one run in one process. Leave the other options out.")
        options["eager"] = True
    result_file = args.result_file and Path(args.result_file).absolute()
    master, page, folder = _master(args, logs), _status_page(args), None
    if not (args.test or args.dry_run):
        folder = RunFolder(
            args.out,
            name=spec.name,
            config=spec.config,
            overwrite=args.overwrite,
            resume=args.resume,
        )
    options["backend"] = device_from(args)

    workflow = workflow_for(spec, args, options["seed"])
    if args.test:
        results = _test(workflow, args.out, options)
    elif folder is None:
        workflow.dry_run(save=False, **options)
        _draw(workflow, args.workflow_graph)
        workflow.log.info("dry run: all is well, and nothing was saved")
        return
    else:
        options |= {
            key: getattr(args, key) for key in ("snapshots", "snapshot_seconds", "snapshot_epochs")
        }
        workflow.prepare(out=folder, **options)
        run_of(workflow).status.origin = origin_of(spec)
        logs.add_file(folder.path / LOG, last=True)
        workflow.log.info("run folder: %s", folder)
        _draw(workflow, args.workflow_graph)
        with (
            page.showing(folder.path) if page else nullcontext(),
            master.attached_to(workflow, spec) if master else nullcontext(),
            reviewing(workflow, folder.path, live=page is not None),
            nullcontext() if args.interactive else showing_progress(workflow),
        ):
            results = run_at_prompt(workflow) if args.interactive else workflow.run()
    if args.command == "train":
        _log_scores(workflow)
    elif not args.test and workflow.finished:
        _log_best_epoch(workflow, results)
    if result_file:
        write_file(result_file, f"{to_json(results, indent=2)}\n".encode())
    if args.timings:
        for unit, (runs, seconds) in workflow.timings().items():
            print(f"{unit:<32} {runs:>10,} runs {seconds:>10.3f} s")
    if args.profile:
        print(profile_of(workflow))


def _log_scores(workflow: Workflow) -> None:
    from mokosh.units import Trainer
    from mokosh.units.recipes.guessing import log_scores

    if isinstance(workflow, Trainer) and workflow.finished:
        log_scores(workflow)


def _log_best_epoch(workflow: Workflow, results: Mapping[str, Any]) -> None:
    """The last line of figures would otherwise be taken for the saved model's."""
    best, epochs = results.get("best_epoch"), results.get("epochs")
    if isinstance(best, int) and isinstance(epochs, list) and 0 < best < len(epochs):
        workflow.log.info("the saved model is that of epoch %d, which was the best", best)


def _tested_config(args: Namespace) -> dict[str, Any]:
    """With --test, the configuration of the run that is tested."""
    if args.test and not args.out:
        raise InputError("--test needs the run's folder. Add --out RUN.")
    return dict(read_marker(Path(args.out))["config"]) if args.test else {}


def _seed_of(args: Namespace) -> Any:
    """Unless it is given, a run that is taken up again keeps its own."""
    again = (args.test or args.resume) and args.out and os.path.exists(Path(args.out, MARKER))
    if args.seed is None:
        return read_marker(Path(args.out)).get("seed", 0) if again else 0
    return args.seed


def _test(workflow: Workflow, run: str, options: Mapping[str, Any]) -> dict[str, Any]:
    from mokosh.units import Trainer

    if not isinstance(workflow, Trainer):
        raise InputError(
            f"--test needs a Trainer, and the script builds a {type(workflow).__name__}."
        )
    return Trainer.evaluate(workflow, run, **options)


def _draw(workflow: Workflow, file: str | None) -> None:
    if file:
        write_file(Path(file), to_dot(workflow).encode())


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
