"""The commands and their options. It imports nothing heavy, so that --help is quick."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from mokosh.version import __version__

_DATA = "a table, arrays, series, a folder of images, sounds or videos, a URL, or a name"

_ANY_MODEL = "a run's folder, a model or .onnx file, or a name on the Hugging Face Hub"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The arguments, by default this process's. It exits on a mistake, --help or --version."""
    parser = make_parser()
    if not (sys.argv[1:] if argv is None else argv):
        parser.exit(2, parser.format_help())
    args, rest = parser.parse_known_args(argv)
    # argparse ends a list of positionals at the first option, and settings may follow options.
    if rest and (not hasattr(args, "settings") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.settings += rest
    return args


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leaves the usage out, which for `run` would be thirty lines above the mistake."""
        self.exit(2, f"{self.prog}: error: {message}\nSee: {self.prog} --help\n")


def make_parser() -> argparse.ArgumentParser:
    """All the commands. The manual's reference is made from it too."""
    parser = _Parser(
        prog="mokosh", description="Train networks and run array workflows.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mokosh {__version__}")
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
                choices=["float32", "tf32", "mixed"],
                help="multiply in TF32 or bfloat16 (mixed), where the hardware gains (float32)",
            )
            add(
                "--blas",
                default="auto",
                metavar="NAME",
                help="a library for the CPU's large products: accelerate, numpy, openblas, mkl, "
                "blis, a path or none (auto: accelerate on Apple silicon)",
            )
            add(
                "--device", type=int, default=0, metavar="N", help="which device of the backend (0)"
            )
            add("--threads", type=int, metavar="N", help="CPU threads (one for each usable core)")
        add("--no-numba", action="store_true", help="run every op in plain numpy")
        return sub

    run = command("run", "run the workflow that a script's build() returns")
    add = run.add_argument
    add("script", metavar="SCRIPT", help="a Python file with a function build()")
    add(
        "settings",
        nargs="*",
        default=[],
        metavar="SETTING",
        help="build()'s arguments: YAML, JSON or TOML files, and key.path=value, which wins",
    )
    add("--dump-config", action="store_true", help="print the resolved configuration, and exit")
    _add_run_options(run)

    train = command("train", "pick a network for a data set, and train it")
    add = train.add_argument
    add("data", metavar="DATA", help=_DATA)
    add("--epochs", type=int, metavar="N", help="passes over the data (by its size)")
    add("--batch-size", type=int, metavar="N", help="samples a step (by the data's size)")
    add("--lr", type=float, metavar="RATE", help="the peak learning rate (the recipe's)")
    add("--validation-ratio", type=float, metavar="SHARE", help="how much to hold out")
    add("--validate-on-end", action="store_true", help="hold out a table's latest rows (a fifth)")
    add("--no-augment", dest="augment", action="store_false", help="never shift or flip samples")
    about = "start from a published network for images; --epochs fine-tunes it (DINOv2 small)"
    add("--pretrained", nargs="?", const=True, metavar="NAME", help=about)
    add("--time-limit", type=_seconds, metavar="TIME", help="end by then: as 90s, 10m or 1.5h")
    _add_read_options(train, for_training=True)
    _add_run_options(train)

    predict = command("predict", "apply a trained model, and print CSV")
    predict.add_argument("run", metavar="RUN", help=_ANY_MODEL)
    predict.add_argument("file", metavar="FILE", help="a file or a folder like the training data")
    about = "a column to copy into the output, such as an id"
    predict.add_argument("--keep", action="append", metavar="COLUMN", help=about)
    _add_read_options(predict, for_training=False)

    add = command("generate", "continue a text with a trained language model").add_argument
    add("run", metavar="RUN", help="a run's folder, or a model file")
    add("prompt", metavar="PROMPT", help="the text to go on from")
    add("--length", type=int, default=200, metavar="N", help="the tokens to add (200)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 takes the likeliest (1)")
    add("--top-k", type=int, metavar="N", help="draw among the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw among the likeliest that add up to P")
    add("--stop", metavar="TEXT", help="end after this text")
    add("--seed", type=int, metavar="N", help="draw the same tokens each time")

    serve = command("serve", "answer requests for a trained model's predictions, over HTTP")
    add = serve.add_argument
    add("run", metavar="RUN", help=_ANY_MODEL)
    add("--max-queue", type=int, default=256, metavar="N", help="requests that may wait (256)")
    _add_server_options(serve, 8000)

    about = "decode and augment batches for loaders on other machines"
    serve_data = command("serve-data", about, computes=False)
    serve_data.add_argument("root", metavar="ROOT", help="the only folder that it reads from")
    _add_server_options(serve_data, 8092)

    dashboard = command("dashboard", "show runs in a browser, live or finished", computes=False)
    about = "a run, or a folder of them (runs/)"
    dashboard.add_argument("folder", nargs="?", default="runs", metavar="FOLDER", help=about)
    _add_server_options(dashboard, None)

    report = command("report", "write a run's report as one file", computes=False)
    add = report.add_argument
    add("run", metavar="RUN", help="a run's folder")
    add("file", nargs="?", metavar="FILE", help="ending in .html or .md (RUN/report.html)")
    add("--plots", metavar="FOLDER", help="also save each plot there, as PNG")
    add("--matplotlib-backend", metavar="NAME", help="which draws those (MPLBACKEND, or Agg)")

    explore = command("explore", "page through a data set in a browser", computes=False)
    add = explore.add_argument
    add("data", metavar="DATA", help=f"{_DATA}; or a script, for its loader's data and pipeline")
    add("settings", nargs="*", default=[], metavar="SETTING", help="a script's, as for run")
    add("--markdown", action="store_true", help="print a summary, and serve no page")
    _add_read_options(explore, for_training=True)
    _add_server_options(explore, None)

    inspect = command("inspect", "show a data set as the loader sees it", computes=False)
    inspect.add_argument("data", metavar="DATA", help=_DATA)
    inspect.add_argument("--json", action="store_true", help="print JSON")
    _add_read_options(inspect, for_training=True)

    runs = command("runs", "compare runs in a table", computes=False)
    add = runs.add_argument
    add("paths", nargs="*", metavar="PATH", help="runs, folders of them, or saved stores (runs/)")
    add("--sort", metavar="COLUMN", help="order the rows by this")
    add("--descending", action="store_true", help="put the largest first")
    add("--save", metavar="FILE", help="merge the runs into a results store there")
    form = runs.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print CSV")

    export = command("export", "write a trained model as ONNX", computes=False)
    export.add_argument("run", metavar="RUN", help="a run's folder, or a model file")
    export.add_argument("file", metavar="FILE", help="such as model.onnx")
    export.add_argument(
        "--raw-inputs",
        action="store_true",
        help="put the table's encoding, the resizing of images and the pipeline in the graph",
    )

    command("devices", "list what can run here, and why the rest cannot", computes=False)
    return parser


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("run").add_argument
    add("--seed", type=int, metavar="N", help="decides every random choice (0)")
    add("--out", metavar="RUN", help="the run's folder (a new one under runs/)")
    add("--overwrite", action="store_true", help="replace an earlier run in that folder")
    add("--resume", action="store_true", help="go on from the last snapshot in --out, or start")
    add("--test", action="store_true", help="score the model in --out on the test split, and exit")
    add("--dry-run", action="store_true", help="take one step of each kind, and save nothing")
    add("--eager", action="store_true", help="run op by op, so that print and pdb show values")
    add("--snapshot-seconds", type=float, default=60, metavar="S", help="between snapshots (60)")
    add(
        "--snapshot-epochs", type=int, metavar="N", help="also save every N epochs (each, if cheap)"
    )
    add("--no-snapshots", dest="snapshots", action="store_false", help="save no snapshots")
    add("--result-file", metavar="FILE", help="write the results there, as JSON")
    add("--log-file", metavar="FILE", help="append the log there too")
    add("--log-file-pid", action="store_true", help="put the process id in that file's name")
    add("--log-id", metavar="ID", help="marks each line of the log files (a random one)")
    add("--log-mongo", metavar="URI", help="copy the log, and the slaves', to MongoDB")
    add("--interactive", action="store_true", help="run in the background, behind a Python prompt")
    add("--web-status", action="store_true", help="serve a live page of the run")
    add("--workflow-graph", metavar="FILE", help="write the graph there for Graphviz, then run")
    add("--timings", action="store_true", help="print each unit's time at the end")
    add("--profile", action="store_true", help="print each kernel's time, and the machine's limit")
    _add_server_options(parser, None, "web-")

    add = parser.add_argument_group("search and ensembles").add_argument
    add("--optimize", type=int, metavar="N", help="try N settings of the Ranges and Choices")
    add("--sampler", choices=["tpe", "genetic", "random"], default="tpe", help="of a search (tpe)")
    about = "what a search improves, as valid/f1 or min:error (the validation accuracy, or loss)"
    add("--objective", metavar="FIGURE", help=about)
    add("--no-prune", dest="prune", action="store_false", help="let poor trials finish")
    add("--ensemble", type=int, metavar="N", help="train N models, which predict averages")
    add("--folds", type=int, metavar="N", help="cross-validate; predict averages the N models")
    add("--sequential", action="store_true", help="train them one after another, not together")
    _add_cluster_options(parser)


def _add_server_options(parser: argparse.ArgumentParser, port: int | None, of: str = "") -> None:
    """A page has no fixed `port`: if the usual one is taken, any other will do."""
    add = parser.add_argument_group("server").add_argument
    about = f"the port; 0 takes any that is free ({port or '8090, if that is free'})"
    add(f"--{of}port", dest="port", type=int, default=port, metavar="P", help=about)
    about = "the address to listen on; any but loopback needs a token (127.0.0.1)"
    add(f"--{of}host", dest="host", default="127.0.0.1", metavar="HOST", help=about)
    about = "holds the token that clients must send (MOKOSH_TOKEN)"
    add("--token-file", metavar="FILE", help=about)


def _add_cluster_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("master and slaves").add_argument
    add("--listen-address", metavar="HOST:PORT", help="be a master, and host the scheduler there")
    add("--master-address", metavar="HOST:PORT", help="be a slave of that master")
    add("--scheduler", metavar="ADDRESS", help="be a master on a Dask cluster that is running")
    add("--workers", type=int, metavar="N", help="start N slaves here")
    add("--nodes", metavar="A,B", help="start a slave on each over ssh, as [USER@]HOST[:PORT]")
    add("--slurm-nodes", action="store_true", help="start one on each node of this SLURM job")
    add("--yarn-nodes", metavar="URL", help="start one on each node of a YARN ResourceManager")
    add("--ssh-config", metavar="FILE", help="for ssh, in place of ~/.ssh/config")
    add("--slave-python", metavar="PATH", help="the nodes' Python (this one's path)")
    add("--slave-launch-transform", metavar="TEXT", help='wraps a slave\'s command, as "srun %%s"')
    add("--respawn", action="store_true", help="start a slave again when it dies")
    add("--wait-for", type=int, metavar="N", help="begin once N slaves have joined")
    add("--credentials", metavar="FILE", help="for TLS; a master makes it (RUN/credentials.pem)")
    add("--insecure", action="store_true", help="no TLS: whoever connects can run code")
    add("--sync-steps", type=int, metavar="N", help="steps in a job (by time)")
    add("--deterministic", action="store_true", help="the same bits, whoever does which job")
    add("--shards", type=int, metavar="N", help="jobs in a deterministic round (4)")
    add("--outer-lr", type=float, metavar="RATE", help="of the step that merges a round")
    add("--outer-momentum", type=float, metavar="M", help="of that step (by the slaves' number)")
    add(
        "--inner-lr-factor",
        type=float,
        metavar="F",
        help="on the rate in a job (by the slaves' number)",
    )
    add("--job-timeout", type=float, metavar="S", help="give a late job to another (by its size)")
    add(
        "--slave-death-probability",
        type=float,
        default=0.0,
        metavar="P",
        help="the chance that a slave dies at each job, for testing",
    )
    add("--launched", action="store_true", help=argparse.SUPPRESS)  # by a master that is listening
    add("--share", help=argparse.SUPPRESS)  # "1/4": the second of four slaves on its machine


def _add_read_options(parser: argparse.ArgumentParser, *, for_training: bool) -> None:
    add = parser.add_argument_group("reading").add_argument
    if for_training:
        about = "the column or array to predict; -1 is the last column. Repeat it for several"
        add("--target", action="append", metavar="NAME", help=about)
        add("--task", choices=["classification", "regression"], help="where the guess is wrong")
        add("--categorical", action="append", metavar="NAME", help="a column to take as text")
        add("--numeric", action="append", metavar="NAME", help="a column to take as quantities")
        add("--size", type=_size, metavar="HxW", help="resize images to this, or to one number")
        add("--channels", type=int, choices=[1, 2, 3], help="grey or mono, stereo, or colour")
        add("--bits", type=int, choices=[8, 16], help="scale images to this depth (their own)")
        add("--sample-rate", type=int, metavar="HZ", help="resample sounds to this (the commonest)")
        add("--duration", type=float, metavar="S", help="cut or fill sounds to this many seconds")
        add("--frames", type=int, metavar="N", help="how many to take of each video (8)")
        add(
            "--steps", type=int, metavar="N", help="cut or fill series to this length (the longest)"
        )
        add("--no-cache", dest="cache", action="store_false", help="keep no decoded files on disk")
    add("--input", metavar="NAME", help="the array of samples, or the column of file names")
    add("--ignore", action="append", metavar="NAME", help="a column to leave out")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table's first row has names",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="where 01/02/2026 is ambiguous")
    about = "of a table or manifest, as cp1251 (any Unicode; otherwise Windows-1252)"
    add("--encoding", metavar="NAME", help=f"the text encoding {about}")
    add("--sheet", metavar="NAME", help="which sheet of a workbook (the first visible)")
    add("--skip-bad", action="store_true", help="leave damaged files out, and count them")
    add("--manifest-root", metavar="DIR", help="where the listed files are (beside their list)")
    add("--allow-imports", action="store_true", help="run the code that an edflow meta.yaml names")


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s?|m|min|h)", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"give a time such as 90s, 10m or 1.5h, and not {text!r}")
    return float(found[1]) * {"m": 60, "min": 60, "h": 3600}.get(found[2], 1)


def _size(text: str) -> list[int] | int:
    try:
        return [int(side) for side in text.lower().split("x")] if "x" in text.lower() else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give 64, or 48x64, and not {text!r}") from None
