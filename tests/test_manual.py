"""The README and the manual: their code runs, their links hold, and the site builds."""

import importlib
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

import pytest
from support import ROOT, idx_files, mokosh, serving, write_folder

from mokosh.launcher.cli.parser import make_parser

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == language]


def commands_in(block):
    """Each line's words, and its comment. A quoted word may go on over several lines."""
    lines = re.findall(r"((?:'[^']*'|[^'\n#])+)(?:# (.*))?\n", block)
    return [(shlex.split(line), comment) for line, comment in lines]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p != TUTORIAL], ids=lambda p: p.name
)
def test_the_docs_python_runs(page):
    Path("page.py").write_text(code := "\n".join(blocks(page, "python")), "utf-8")
    if re.search(r"^(from|import) torch", code, re.M):
        pytest.importorskip("torch")
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_the_command_line_page_runs():
    page = ROOT / "docs/command-line.md"
    Path("net.py").write_text(blocks(page, "python")[0])
    Path("wide.yaml").write_text(blocks(page, "yaml")[0])
    write_folder("digits", idx_files())
    commands = [words for block in blocks(page, "sh") for words, _ in commands_in(block)]
    assert len(commands) >= 3
    for _, *args in commands:
        assert mokosh(*args).returncode == 0, args


@pytest.mark.slow
def test_the_readmes_commands_for_a_file_run():
    rows = [f"{length},{'rose' if length > 20 else 'iris'}\n" for length in range(40)]
    Path("flowers.csv").write_text("length,species\n" + "".join(rows))
    Path("new-flowers.csv").write_text("length\n3\n37\n")
    (block,) = [x for x in blocks(README, "sh") if x.startswith("mokosh")]
    _, predicted = [mokosh(*words[1:], check=True).stdout for words, _ in commands_in(block)]
    assert [x.split(",")[0] for x in predicted.splitlines()] == ["prediction", "iris", "rose"]


class Reader:
    """Does what the tutorial says, and keeps what the commands print."""

    def __init__(self, servers):
        self.servers, self.port, self.printed, self.programs = servers, None, "", set()

    def type(self, words, comment):
        program, *args = words
        self.programs.add(args[0] if program == "mokosh" else program)
        if program == "mokosh" and args[0] in ("serve", "dashboard"):
            self.port = self.servers.enter_context(serving(*args))
            assert b"<html" in urlopen(f"http://127.0.0.1:{self.port}").read()
            return
        start = {"python": [sys.executable], "mokosh": [sys.executable, "-m", "mokosh.launcher"]}
        args = [x.replace("localhost:8000", f"127.0.0.1:{self.port}") for x in args]
        command, status = [*start.get(program, [program]), *args], 0
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            if comment == "press Ctrl-C":
                next(line for line in process.stdout if line.startswith("epoch"))
                process.send_signal(signal.SIGINT)
                status = 130
            self.printed += process.stdout.read()
        assert process.returncode == status, words

    def compare(self, shown):
        """Each line that is shown was printed, but for its figures and what "..." leaves out."""
        printed = [without_figures(line) for line in self.printed.splitlines()]
        for line in map(without_figures, shown.splitlines()):
            pattern = re.escape(line).replace(re.escape("..."), ".*")
            assert any(re.fullmatch(pattern, x) for x in printed), line
        self.printed = ""


def without_figures(line):
    return re.sub(r"\b\d+(\.\d+)?(e-\d+)?", "0", " ".join(line.split()))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_tutorial_works_from_top_to_bottom():
    (_, install), *steps = FENCED.findall(TUTORIAL.read_text("utf-8"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert {*re.search(r"\[(.*)\]", install)[1].split(",")} <= {*extras["optional-dependencies"]}
    with ExitStack() as servers:
        reader = Reader(servers)
        for language, text in steps:
            if language == "python":
                Path(text.split()[1]).write_text(text)  # its first line is "# NAME"
            elif language == "text":
                reader.compare(text)
            else:
                for words, comment in commands_in(text):
                    reader.type(words, comment)
    assert reader.programs >= {"inspect", "train", "predict", "run", "serve", "curl"}
    assert "resumed from" in Path("runs/long/log.txt").read_text()


def prose_of(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def test_as_plain_markdown_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose_of(page)):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {file}#{anchor}"


def test_the_contents_list_every_page():
    listed = re.findall(r"^- \[.*?\]\((.*?)\)", prose_of(ROOT / "docs/index.md"), re.M)
    assert sorted([*listed, "index.md"]) == sorted(page.name for page in PAGES[1:])


def test_ci_runs_the_readmes_test_command():
    (command,) = [x for block in blocks(README, "sh") for x in block.splitlines() if "pytest" in x]
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def test_the_readmes_chart_shows_the_current_figures():
    chart = runpy.run_path(str(ROOT / "benchmarks/chart.py"))["chart"]
    assert chart() == (ROOT / "docs/speed.svg").read_text("utf-8")


class Markup(HTMLParser):
    """A page's ids, its links, and the addresses of what a browser loads for it."""

    def __init__(self, file):
        super().__init__()
        self.ids, self.links, self.loads = set(), [], []
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        for name, value in attrs:
            if name == "id":
                self.ids.add(value)
            elif name in ("href", "src", "srcset", "action", "data"):
                (self.links if tag == "a" else self.loads).append(value)


def faults_of(site):
    """Broken links and anchors, and whatever would be loaded from another host."""
    pages = {file: Markup(file) for file in site.resolve().rglob("*.html")}
    for file, page in pages.items():
        yield from (f"{file.name} loads {x}" for x in page.loads if urlsplit(x).netloc)
        for address in page.links + page.loads:
            scheme, host, path, _, anchor = urlsplit(unquote(address))
            target = (file.parent / path).resolve() if path else file
            if scheme or host:
                continue
            if not target.exists() or (anchor and anchor not in pages[target].ids):
                yield f"{file.name} leads to {address}"
    for file in site.rglob("*.css"):
        if re.search(r"""(url\(|@import)\s*["']?(https?:)?//""", file.read_text("utf-8")):
            yield f"{file.name} loads from another host"


def test_the_faults_of_a_site_are_found():
    html = '<a id="a" href="#a"><a href="#b"><a href="c.html"><a href="https://d.test">'
    files = {"a.html": html + '<script src="//e.test/e.js">', "a.css": "@import 'https://f.test'"}
    write_folder("site", {name: text.encode() for name, text in files.items()})
    assert list(faults_of(Path("site"))) == [
        "a.html loads //e.test/e.js",
        "a.html leads to #b",
        "a.html leads to c.html",
        "a.css loads from another host",
    ]


@pytest.mark.slow
def test_the_site_builds_with_no_warning_and_has_every_public_name_and_option():
    for folder in ("docs", "examples"):  # a build writes the reference among the pages
        shutil.copytree(ROOT / folder, folder)
    (command,) = re.findall(r"`sphinx-build (-W .*?)`", README.read_text("utf-8"))
    build = [sys.executable, "-m", "sphinx", "-q", *command.split()]
    done = subprocess.run(build, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    site = Path(command.split()[-1])
    assert list(faults_of(site)) == []

    ids = {x for file in site.glob("reference/*.html") for x in Markup(file).ids}
    modules = re.findall(r"^\| `(mokosh\.[\w.]+)`", prose_of(ROOT / "docs/reference.md"), re.M)
    names = {f"{x}.{name}" for x in modules for name in importlib.import_module(x).__all__}
    assert len(modules) == 7 and names - ids == {"mokosh.units.initializers"}

    text = (site / "reference/commands.html").read_text("utf-8")
    for name, parser in make_parser()._actions[-1].choices.items():
        flags = set(re.findall(r"--[a-z-]+", parser.format_usage()))
        assert f"command-{name}" in ids and flags <= set(re.findall(r"--[a-z-]+", text))
