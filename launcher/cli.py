"""Parses the command line. A command's own module, and numpy with it, loads only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `mokosh` command, and return its exit status: 2 for bad input, 1 for a failure."""
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse ends a list of positionals at the first option, and settings may follow options.
    if rest and (args.command != "run" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.settings += rest
    if args.no_numba:
        os.environ["MOKOSH_NO_NUMBA"] = "1"

    from mokosh.engine import InputError, MokoshError

    try:
        importlib.import_module(f".commands.{args.command}", __package__).execute(args)
        sys.stdout.flush()
    except MokoshError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except MemoryError as error:
        print(
            f"error: out of memory. Use a smaller model, batch or data set. {error}",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mokosh", description="Train networks and run array workflows.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mokosh {version('mokosh')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, *, computes: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        add = sub.add_argument_group("device").add_argument
        if computes:
            add("--backend", default="auto", metavar="NAME", help="numpy, opencl or cuda (auto)")
            add("--device-memory", metavar="SIZE", help="use at most this much of a GPU, as 200MB")
            add("--no-fallback", action="store_true", help="fail if the GPU's memory runs out")
            add(
                "--precision",
                default="float32",
                choices=["float32", "mixed"],
                help="mixed multiplies in bfloat16, on CUDA's sm_80 and later (float32)",
            )
            add("--device", type=int, default=0, metavar="N", help="which of its devices (0)")
            add("--threads", type=int, metavar="N", help="CPU threads (one for each usable core)")
        add("--no-numba", action="store_true", help="run every op in plain numpy")
        return sub

    add = command("run", "run the workflow that a script's build() returns").add_argument
    add("script", metavar="SCRIPT", help="a Python file with a function build()")
    add(
        "settings",
        nargs="*",
        default=[],
        metavar="SETTING",
        help="build()'s arguments: YAML, JSON or TOML files, and key.path=value, which wins",
    )
    add("--seed", type=int, default=0, metavar="N", help="decides every random choice (0)")
    add("--out", metavar="RUN", help="the run's folder (a new one under runs/)")
    add("--overwrite", action="store_true", help="replace an earlier run in that folder")
    add("--result-file", metavar="FILE", help="write the results there, as JSON")
    add("--log-file", metavar="FILE", help="append the log there too")
    add("--log-file-pid", action="store_true", help="put the process id in that file's name")
    add("--log-id", metavar="ID", help="marks each line of the log files (a random one)")
    add("--dump-config", action="store_true", help="print the resolved configuration, and exit")
    add("--workflow-graph", metavar="FILE", help="write the graph there for Graphviz, then run")
    add("--timings", action="store_true", help="print each unit's time at the end")

    add = command("predict", "apply a trained model, and print CSV").add_argument
    add("run", metavar="RUN", help="a run's folder, or a model file")
    add("file", metavar="FILE", help="samples in an npy or IDX file")

    command("devices", "list what can run here, and why the rest cannot", computes=False)
    return parser
