"""Writes the reference as Markdown: of each `__all__` from its docstrings, and of the commands.

Docstrings are Markdown, with Google's sections `Args:` and `Attributes:`.
"""

import argparse
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from mokosh.launcher.cli.parser import make_parser


class Topic(NamedTuple):
    """A page. It has the names of `module` that are defined under one of its `folders`.

    With no folders, it has those that no other page does. `others` are classes that users meet,
    but do not import.
    """

    name: str
    title: str
    module: str
    folders: tuple[str, ...] = ()
    others: tuple[str, ...] = ()


TOPICS = [
    Topic("training", "Trainers and models", "units"),
    Topic("layers", "Layers", "units", ("units.layers", "units.sequential")),
    Topic("initializers", "Initializers", "units.initializers"),
    Topic("losses", "Losses", "units", ("units.losses",)),
    Topic(
        "solvers",
        "Solvers and schedules",
        "units",
        ("units.solvers", "units.schedules"),
        ("units.solvers.base.Solver",),
    ),
    Topic("monitors", "Monitors", "units", ("units.monitors",)),
    Topic(
        "exchange",
        "PyTorch and ONNX",
        "units",
        ("units.exchange",),
        ("units.exchange.pytorch.layer.TorchLayer", "units.exchange.onnx_import.layer.OnnxLayer"),
    ),
    Topic("loaders", "Data sets and loaders", "loaders"),
    Topic("pipelines", "Pipelines", "loaders", ("loaders.pipeline",)),
    Topic(
        "tracing",
        "trace, loops and random numbers",
        "kernels",
        ("kernels.tracing", "kernels.control", "kernels.draws"),
        ("kernels.tracing.function.Traced",),
    ),
    Topic("ops", "Ops", "kernels"),
    Topic("workflows", "Workflows, runs and errors", "engine"),
    Topic("arrays", "Arrays, graphs and plans", "engine", ("engine.graph",)),
    Topic(
        "devices",
        "Devices",
        "engine",
        ("engine.backends", "engine.device", "engine.cpu", "engine.gpu", "engine.launch"),
    ),
    Topic("extend", "What ops are made of", "kernels.extend"),
    Topic("launcher", "Search spaces", "launcher"),
]
COMMANDS = "commands"
PROPERTY = property | functools.cached_property

INTERNAL = {
    "AcceleratedUnit": "move_to_numpy prepare run",
    "AeonLoader": "confined_to new_pass",
    "Array": "alias all_memory in_parts seen_as whole",
    "CUDADevice": "finish_all index_of timer",
    "Condition": "conditions evaluate",
    "Context": "dice",
    "Dataset": "cropped_to decoded_at fitted_to followed_by for_training in_detail "
    "in_table_version target_column",
    "FormulaOp": "inlined_into",
    "FullBatchLoader": "arranged augmented batch_size_at emit_padded example gathers_on_host "
    "has_own_batches host_batch host_batches ignore_label is_stream keep_units leave_unnormalized "
    "members_at model_facts normalized read_tables_as resume_facts shapes_at varying_parts",
    "Graph": "adopt run",
    "MemberMean": "of_host",
    "NumpyDevice": "memory_of with_memory",
    "Op": "beside fuse inline into_reader parted read_through signature trim within",
    "OpUnit": "cuda_run numpy_run ocl_run",
    "OpenCLDevice": "active graph",
    "Pipeline": "active context inputs mode run",
    "Plan": "build release",
    "ReadOptions": "targets warn_of_unused",
    "RunFolder": "add_metrics go_back hold release sync_metrics",
    "SequenceLoader": "arranged model_facts resume_facts",
    "Slave": "record speed",
    "Trainer": "active_monitors best_criterion best_model_state initialize resume_facts",
    "WindowLoader": "arranged batch_size_at resume_facts",
    "Workflow": "heartbeat notify",
}
"""Methods that only Mokosh's own parts call. Like those with no docstring, they get no entry."""


def pages() -> dict[str, str]:
    """The text of each page, by its name."""
    return {x.name: topic_page(x) for x in TOPICS} | {COMMANDS: commands_page()}


def names_of(topic: Topic) -> dict[str, Any]:
    """The page's classes and functions, by their full names."""
    module, found = importlib.import_module(f"mokosh.{topic.module}"), {}
    siblings = [x for x in TOPICS if x.module == topic.module]
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.ismodule(value):  # it has a page of its own
            continue
        home = value.__module__.removeprefix("mokosh.")
        folders = next((x.folders for x in siblings if home.startswith(x.folders)), ())
        if folders == topic.folders:
            found[f"{module.__name__}.{name}"] = value
    return found | {f"mokosh.{x}": pkgutil.resolve_name(f"mokosh.{x}") for x in topic.others}


@functools.cache
def targets() -> dict[str, str]:
    """The entry that a word in backticks stands for, as "Dense" or "Model.load".

    A word that numpy has too, or that two modules use for different things, stands for none. Nor
    does the name of an op or of a part of one, as those are everyday words.
    """
    meanings: dict[str, dict[Any, str]] = {}
    for topic in TOPICS:
        for path, value in names_of(topic).items():
            name = path.rpartition(".")[2]
            is_everyday = name.islower() and topic.name in ("ops", "extend", "launcher")
            if name != "trace" and (is_everyday or hasattr(np, name)):
                continue
            meanings.setdefault(name, {}).setdefault(value, path)
            for method in members(value):
                meanings[f"{name}.{method}"] = {method: f"{path}.{method}"}
    return {word: next(iter(x.values())) for word, x in meanings.items() if len(x) == 1}


def topic_page(topic: Topic) -> str:
    module, names = importlib.import_module(f"mokosh.{topic.module}"), names_of(topic)
    parts = [f"# {topic.title}", f"Import these from `{module.__name__}`."]
    if "." in topic.module:
        parts.append(inspect.getdoc(module) or "")
    parts += [entry(path, value) for path, value in names.items()]
    return "\n\n".join(parts) + "\n"


def entry(path: str, value: Any) -> str:
    module, _, name = path.rpartition(".")
    if not inspect.isclass(value):
        body = f":module: {module}\n\n{markdown(value.__doc__)}"
        return directive("function", name + signature(value), body)
    parts = [f":module: {module}", markdown(value.__doc__)]
    if base := next((x.__name__ for x in value.__mro__[1:] if x.__name__ in targets()), None):
        parts.append(f"Subclass of `{base}`.")
    for method, member in members(value).items():
        text = markdown(member.__doc__)
        if isinstance(member, PROPERTY):
            parts.append(directive("property", method, f"\n{text}"))
        elif isinstance(member, classmethod | staticmethod):
            call = signature(getattr(value, method))
            parts.append(directive("method", method + call, f":classmethod:\n\n{text}"))
        else:
            parts.append(directive("method", method + signature(member), f"\n{text}"))
    if issubclass(value, BaseException):
        return directive("exception", name, "\n\n".join(parts), "````")
    made_by = value if value.__init__ is object.__init__ else value.__init__
    return directive("class", name + signature(made_by), "\n\n".join(parts), "````")


def members(value: Any) -> dict[str, Any]:
    """The methods and properties that a class itself defines, and that get an entry."""
    if not inspect.isclass(value):
        return {}
    internal = INTERNAL.get(value.__name__, "").split()
    if unknown := set(internal) - vars(value).keys():
        raise LookupError(f"INTERNAL lists what {value.__name__} does not have: {unknown}")
    return {
        name: member
        for name, member in vars(value).items()
        if not name.startswith("_") and name not in internal
        if isinstance(member, FunctionType | classmethod | staticmethod | PROPERTY)
        if member.__doc__
    }


def directive(kind: str, head: str, body: str, fence: str = "```") -> str:
    return f"{fence}{{py:{kind}}} {head}\n{body}\n{fence}"


def signature(function: Any) -> str:
    """As a caller sees it: with no types, and no `self` or private arguments."""
    shown = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name != "self" and not name.startswith("_"):
            shown.append(parameter.replace(annotation=parameter.empty))
    return re.sub(r"<[^<>]+>", "...", str(inspect.Signature(shown)))


def markdown(docstring: str) -> str:
    """The text, with each section as a list of definitions."""

    def section(found: re.Match[str]) -> str:
        title = {"Args": "Arguments"}.get(found[1], found[1])
        lines = [f"**{title}**\n"]
        for item in re.split(r"\n(?=\S)", textwrap.dedent(found[2]).strip()):
            names, text = " ".join(item.split()).split(": ", 1)
            lines.append(f"*{names}*\n: {text}\n")
        return "\n".join(lines)

    text = inspect.cleandoc(docstring) + "\n"
    return re.sub(r"^(Args|Attributes):\n((?: +.*\n)+)", section, text, flags=re.MULTILINE)


@functools.cache
def commands() -> dict[str, argparse.ArgumentParser]:
    (action,) = (x for x in make_parser()._actions if x.dest == "command")
    return dict(action.choices)


def command_in(text: str) -> str | None:
    """The label of the command with which a command line begins."""
    found = re.match(r"mokosh ([\w-]+)", text)
    return f"command-{found[1]}" if found and found[1] in commands() else None


def commands_page() -> str:
    """Options that several commands share are listed once, at the end."""
    parts = [
        "# Commands",
        "`mokosh COMMAND --help` prints the same. Defaults are in parentheses.",
    ]
    tables = {name: dict(option_tables(parser)) for name, parser in commands().items()}
    of_run = tables["run"] | {"reading": tables["train"]["reading"]}
    shared = {title: rows for title, rows in of_run.items() if title not in ("", "server")}
    for name, parser in commands().items():
        about = parser.description or ""
        usage = " ".join(x for x in map(spelling, parser._actions) if not x.startswith("-"))
        parts += [
            f"(command-{name})=\n## mokosh {name}",
            f"{about[0].upper()}{about[1:]}.",
            f"```text\nmokosh {name} {usage}\n```",
        ]
        common = [title for title, rows in tables[name].items() if shared.get(title) == rows]
        parts.append(
            table([row for x in tables[name] if x not in common for row in tables[name][x]])
        )
        if common:
            links = ", ".join(f"[{x}](#options-{x.replace(' ', '-')})" for x in common)
            parts.append(f"It also takes the options for: {links}.")
    for title, rows in shared.items():
        parts += [f"## Options: {title}", table(rows)]
    return "\n\n".join(parts) + "\n"


def option_tables(parser: argparse.ArgumentParser) -> Iterator[tuple[str, list[str]]]:
    """The rows of each group of options, by its title. Those of no group have none."""
    positional, optional, *groups = parser._action_groups
    titled = [(x.title or "", x._group_actions) for x in groups]
    for title, actions in [("", positional._group_actions + optional._group_actions), *titled]:
        shown = [x for x in actions if x.help != argparse.SUPPRESS and x.dest != "help"]
        yield title, [f"| `{spelling(x)}` | {meaning(x)} |" for x in shown]


def spelling(action: argparse.Action) -> str:
    value = str(action.metavar or ",".join(map(str, action.choices or ())).join("{}"))
    value = {0: "", "?": f"[{value}]", "*": f"[{value} ...]"}.get(action.nargs or 1, value)
    return " ".join([", ".join(action.option_strings), "" if action.nargs == 0 else value]).strip()


def meaning(action: argparse.Action) -> str:
    text = re.sub(r"(?<!\w)--[\w-]+", r"`\g<0>`", (action.help or "").replace("%%", "%"))
    return text[0].upper() + text[1:] if re.match(r"[a-z]+\b(?!\()", text) else text


def table(rows: list[str]) -> str:
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows])
