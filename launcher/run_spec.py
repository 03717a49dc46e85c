"""What a command is to run: a script or a data set, with its configuration."""

import functools
import hashlib
import inspect
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mokosh.engine import InputError, RunFolder, Workflow
from mokosh.engine.runs.folder import EDITION, MARKER, edition_of

from .arguments import read_options
from .config import resolve
from .recipe_options import pretrained_choices, search_space, time_budget
from .script import load_build
from .search.searchables import Range, searchables, settled

PARTS = ("engine", "kernels", "loaders", "units", "launcher")  # folders beside this file's own
CHOICES = ("epochs", "batch_size", "lr", "validation_ratio", "augment", "pretrained")


@dataclass(frozen=True)
class RunSpec:
    """How to build a command's workflow, as often as a search or a slave needs it.

    Attributes:
        name: For the run's folder.
        configure: Gives the configuration, with some searched values in place of their defaults.
        find_space: Gives `space`, which may take as long as building does.
        build: Takes a configuration and a seed.
        words: The command's own words, with which a slave finds the same script or data.
    """

    name: str
    configure: Callable[[Mapping[tuple[Any, ...], Any]], dict[str, Any]]
    find_space: Callable[[], Mapping[tuple[Any, ...], Any]]
    build: Callable[[Mapping[str, Any], int], Workflow]
    words: list[str]
    script: Path | None = None

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """With no searched values."""
        return self.configure({})

    @functools.cached_property
    def space(self) -> Mapping[tuple[Any, ...], Any]:
        """What may be searched, by its path in the configuration."""
        return self.find_space()

    def sources(self) -> dict[str, bytes]:
        """The script, and the modules beside it that are loaded, by their relative paths."""
        if self.script is None:
            return {}
        home, found = self.script.resolve().parent, {self.script.name: self.script}
        for name, module in list(sys.modules.items()):
            path = (
                Path(vars(module).get("__file__") or "") if hasattr(module, "__dict__") else Path()
            )
            inside = home.joinpath(*name.split("."))
            if path in (inside.with_suffix(".py"), inside / "__init__.py"):
                found[path.relative_to(home).as_posix()] = path
        return {name: path.read_bytes().replace(b"\r\n", b"\n") for name, path in found.items()}

    def code_facts(self) -> dict[str, str]:
        """Digests of Mokosh and of the script's files, which a master and a slave compare."""
        parts = [Path(__file__).parent.with_name(name) for name in PARTS]
        ours = b"".join(x.read_bytes() for part in parts for x in sorted(part.rglob("*.py")))
        texts = {"Mokosh's code": ours.replace(b"\r\n", b"\n")}
        for name, text in self.sources().items():
            texts["the script" if self.script and name == self.script.name else name] = text
        return {name: hashlib.sha256(text).hexdigest()[:12] for name, text in texts.items()}


def spec_for(args: Namespace, earlier: Mapping[str, Any]) -> RunSpec:
    """`earlier` is the configuration of a run that is tested, or of this slave's master."""
    return (_from_script if args.command == "run" else _from_data)(args, earlier)


def _from_script(args: Namespace, earlier: Mapping[str, Any]) -> RunSpec:
    script = Path(args.script)
    function = load_build(script)
    say_once = functools.cache(logging.getLogger("mokosh").info)  # a search builds many times

    def build(config: Mapping[str, Any], seed: int) -> Workflow:
        workflow = function(**config)
        if not isinstance(workflow, Workflow):
            raise InputError(f"build() in {script} must return a Workflow, not {workflow!r}.")
        for notice in _notices_of(workflow):
            say_once("note: %s", notice)
        return workflow

    configure = functools.partial(resolve, function, args.settings, earlier)
    config, declared = configure({}), dict(searchables(_defaults(function)))
    # What a setting fixes stays the same whatever is put in its default's place.
    space = {
        path: value
        for path, value in declared.items()
        if any(configure({path: other}) != config for other in _extremes(value))
    }
    return RunSpec(script.stem, configure, lambda: space, build, ["run", str(script)], script)


def _notices_of(workflow: Workflow) -> list[str]:
    """What was left out or guessed in reading the data sets that its loader was given."""
    if (loader := getattr(workflow, "loader", None)) is None:
        return []
    from mokosh.loaders import Dataset
    from mokosh.loaders.varying import all_items

    given = all_items(getattr(loader, "dataset", None))
    return [notice for data in given if isinstance(data, Dataset) for notice in data.notices]


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: x.default for name, x in inspect.signature(function).parameters.items()}


def _extremes(value: Any) -> tuple[Any, ...]:
    return (value.low, value.high) if isinstance(value, Range) else tuple(value.options)


def _edition(args: Namespace) -> int:
    """A run that goes on, or is tested, keeps its rules for data and its recipe. So do slaves."""
    if hasattr(args, "edition"):
        return int(args.edition)
    if args.out and (args.resume or args.test) and Path(args.out, MARKER).exists():
        return edition_of(Path(args.out)) if args.test else RunFolder(args.out, resume=True).edition
    return EDITION


def _from_data(args: Namespace, earlier: Mapping[str, Any]) -> RunSpec:
    from mokosh.loaders import open_dataset
    from mokosh.loaders.datasets.urls import is_url, shown
    from mokosh.loaders.options import TABLE_VERSION
    from mokosh.units import suitable_trainer

    time_left = time_budget(args)
    options, choices = read_options(args), {name: getattr(args, name) for name in CHOICES}
    if args.validate_on_end or earlier.get("validate_on_end"):
        choices["validate_on_end"] = True
    if earlier:
        choices |= {name: earlier[name] for name in CHOICES if name in earlier}
        given = {
            key: x for key, x in options.items() if not isinstance(x, bool) or key not in earlier
        }
        options = read_options(Namespace(**earlier)) | given | {"allow_imports": args.allow_imports}
    if folds := getattr(args, "folds", None):
        if args.validation_ratio is not None or args.validate_on_end:
            other = "--validate-on-end" if args.validate_on_end else "--validation-ratio"
            raise InputError(f"--folds chooses what is validated on. Leave {other} out.")
        choices["validation_ratio"] = 1 / max(2, folds)

    @functools.cache
    def dataset() -> Any:
        version = min(_edition(args), TABLE_VERSION)
        # With a published network, --size is that of its input, and its preparation resizes.
        reading = options | {"size": None} if choices["pretrained"] else options
        data = open_dataset(args.data, table_version=version, **reading).for_training()
        log = logging.getLogger("mokosh")
        for notice in data.notices:
            if not (choices["pretrained"] and notice.endswith("see --size")):
                log.info("note: %s", notice)
        if data.task is not None and options.get("task") is None:
            other = "regression" if data.task == "classification" else "classification"
            log.info("task: %s (--task %s overrides it)", data.task, other)
        return data

    def build(config: Mapping[str, Any], seed: int) -> Workflow:
        chosen = {name: config[name] for name in choices}
        data = dataset()
        chosen |= pretrained_choices(data, chosen, options, args)
        chosen["time_limit"] = time_left()
        return suitable_trainer(data, seed=seed, edition=_edition(args), **chosen)

    def find_space() -> dict[tuple[Any, ...], Any]:
        dataset()  # its notes are logged once, and the recipe's when the search builds it
        return search_space(choices, _edition(args), lambda: build(configure({}), 0))

    data = shown(args.data) if is_url(args.data) else args.data  # a run's files keep no secrets
    configure = functools.partial(settled, {"data": data, **options, **choices})
    name = Path(data).absolute().name.split(".")[0] or "train"
    words = ["train", args.data]
    if args.allow_imports:
        words.append("--allow-imports")
    return RunSpec(name, configure, find_space, build, words)
