"""Makes a site of pages that are plain Markdown, with no directives in them.

The sidebar is the lists of index.md, the reference is written before each build, and a public name
in backticks becomes a link to its entry.
"""

import re
from pathlib import Path
from typing import Any

import reference
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

FINDER = "find"
OF_OTHER_LIBRARIES = {"onnx", "aeon-and-edflow"}
"""The pages whose names, such as `LSTM`, are mostly not Mokosh's."""


def write_reference(app: Sphinx) -> None:
    folder, pages = Path(app.srcdir, "reference"), reference.pages()
    folder.mkdir(exist_ok=True)
    for file in folder.glob("*.md"):
        if file.stem not in pages:
            file.unlink()
    for name, text in pages.items():
        file = folder / f"{name}.md"
        if not file.exists() or file.read_text("utf-8") != text:  # a new date means a new build
            file.write_text(text, "utf-8")


def toctree(entries: list[str], *options: str) -> str:
    return "\n".join(["\n```{toctree}", *options, *entries, "```\n"])


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            links = re.findall(r"^- \[(.+?)\]\(([\w-]+)\.md\)", section, re.MULTILINE)
            entries = [f"{title} <{name}>" for title, name in links]
            source[0] += toctree(entries, ":hidden:", f":caption: {section.splitlines()[0]}")
    elif page == "reference":
        names = [*(x.name for x in reference.TOPICS), reference.COMMANDS]
        source[0] += toctree([f"reference/{name}" for name in names], ":titlesonly:")


def link_names(app: Sphinx, tree: nodes.document) -> None:
    if app.env.docname in OF_OTHER_LIBRARIES:
        return
    for code in list(tree.findall(nodes.literal)):
        if isinstance(code.parent, nodes.reference | nodes.title | addnodes.pending_xref):
            continue
        text = code.astext()
        if target := reference.targets().get(text.partition("(")[0]):
            domain, kind = "py", "obj"
        elif target := reference.command_in(text):
            domain, kind = "std", "ref"
        else:
            continue
        link = addnodes.pending_xref(
            refdomain=domain, reftype=kind, reftarget=target, refexplicit=True
        )
        code.replace_self(link)
        link += code


def move_search_page(app: Sphinx) -> list[tuple[str, dict[str, Any], str]]:
    """Sphinx would write it over search.html, which is the page of search.md."""
    app.builder.search = False
    return [(FINDER, {}, "search.html")]


def point_to_search_page(app: Sphinx, page: str, template: str, context: Any, tree: Any) -> None:
    pathto = context["pathto"]
    context["pathto"] = lambda to, *args, **options: pathto(
        FINDER if to == "search" else to, *args, **options
    )


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_contents)
    app.connect("doctree-read", link_names)
    app.connect("html-collect-pages", move_search_page)
    app.connect("html-page-context", point_to_search_page)
    return {"parallel_read_safe": True}
