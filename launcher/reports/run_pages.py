"""The page of one run, and the page that compares many."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from mokosh.engine.display import panel
from mokosh.engine.display.charts import Chart, Line
from mokosh.engine.display.drawing import COLOURS
from mokosh.engine.display.formatting import clipped, number, shortened
from mokosh.engine.display.markup import card, table, tag
from mokosh.engine.display.page import Page, address
from mokosh.engine.display.pictures import shown
from mokosh.engine.display.svg import as_svg
from mokosh.engine.runs.files import to_json
from mokosh.units.curves import training_charts

from .comparison import Row, flattened, sorted_rows
from .facts import Facts
from .review import confusion_drawing, look_from
from .summaries import epochs_of

MOST_ROWS = 200  # of settings, and of results
MOST_TEXT, WIDEST_CELL = 4000, 120  # characters of a value by itself, and among other runs'


class View(NamedTuple):
    """What the user has chosen in a table of runs.

    Attributes:
        picks: The runs to plot. With none at all, they are chosen for the user.
        sort: A column's name, with a minus in front for the highest first.
    """

    picks: Sequence[str] = ()
    sort: str = ""


def headlines(facts: Facts) -> dict[str, str]:
    figures, setup = facts["model"]["figures"], facts["model"]["setup"]
    found = {"Epochs": str(len(facts["epochs"]))} if facts["epochs"] else {}
    if facts["epochs"] and "best_epoch" in figures:
        found["Best epoch"] = str(figures["best_epoch"])
    if "best trial" in figures:
        found["Best so far" if facts["state"] == "running" else "Best"] = (
            f"trial {figures['best trial']}"
        )
        objective = setup.get("best by", "")[4:]
        if objective in figures and objective != "valid/accuracy":
            found[objective] = number(figures[objective])
    validation = "Mean validation" if "members" in figures else "Validation"
    for mode, word in (("valid", validation), ("test", "Test")):
        if name := next((x for x in ("accuracy", "rmse", "loss") if f"{mode}/{x}" in figures), ""):
            value = figures[f"{mode}/{name}"]
            found[f"{word} {name}"] = f"{value:.2%}" if name == "accuracy" else number(value)
        for name in (x for x in ("iou", "perplexity", "auc") if f"{mode}/{x}" in figures):
            found[f"{word} {name}"] = number(figures[f"{mode}/{name}"])
    return found


def settings_and_results(facts: Facts) -> dict[str, list[tuple[str, Any]]]:
    """Rows of a name and a value, by title."""
    model = facts["model"]
    settings = "Settings of the best trial" if "best trial" in model["figures"] else "Settings"
    results = {
        key: x
        for key, x in facts["results"].items()
        if not (facts["parts"] and key in ("trials", "members"))  # they have a table of their own
    }
    trees = {settings: model["setup"] | model["settings"], "Results": results}
    return {
        title: [(key, _text(x)) for key, x in flattened(tree).items() if x not in ([], None)][
            :MOST_ROWS
        ]
        for title, tree in trees.items()
        if tree
    }


def _text(value: Any) -> str:
    return (
        number(value)
        if isinstance(value, float)
        else clipped(value if isinstance(value, str) else to_json(value), MOST_TEXT)
    )


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    return value if isinstance(value, str) else to_json(value)


def as_table(rows: Sequence[Row]) -> tuple[list[str], list[list[Any]]]:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[_cell(row.get(key)) for key in columns] for row in rows]
    for at in range(len(columns)):
        texts = [line for line in cells if isinstance(line[at], str)]
        for line, text in zip(texts, shortened([x[at] for x in texts], WIDEST_CELL), strict=True):
            line[at] = text
    return columns, cells


def review_scope(review: Facts) -> str:
    counted = sum(map(sum, review["confusion"]))
    split = "validation" if review["split"] == "valid" else "test"
    scope = f"{review.get('samples', counted):,} {split} samples"
    if "samples" in review:
        scope = f"{counted:,} positions of {scope}"
    return f"The model of epoch {review['epoch']}, on {scope}."


def run_page(facts: Facts, root: Path, view: View, *, served: bool = True) -> Page:
    status, review = facts["status"], facts["review"]
    cards = [panel.summary_card(facts["state"], status, headlines(facts), facts["problems"])]
    cards += panel.chart_cards(training_charts(facts["epochs"], status))
    if facts["parts"]:
        cards += _comparison(facts["parts"], root, view, facts["name"] if served else None)
    if status and status["slaves"]:
        cards.append(card("Slaves", table(*as_table(status["slaves"])), key="slaves", wide=True))
    if review:
        cards += _review_cards(review)
    if status:
        cards.append(panel.graph_card(status["graph"]))
    for title, rows in settings_and_results(facts).items():
        cards.append(card(title, table(["name", "value"], rows), key=title.split()[0].lower()))
    if facts["log"]:
        text = tag("div", tag("pre", "\n".join(facts["log"])), class_="scroll log")
        cards.append(card("Log", text, key="log", wide=True))
    links = [] if facts["name"] == "." else [("All runs", address(""))]
    links.append(("JSON", address("run.json", name=facts["name"])))
    return Page(facts["title"], cards, links if served else (), served)


def overview_page(rows: Sequence[Row], root: Path, view: View) -> Page:
    empty = card("Runs", tag("p", "There are none yet.", class_="quiet"), key="runs", wide=True)
    cards = _comparison(rows, root, view, "") if rows else [empty]
    return Page(root.resolve().name, cards, [("JSON", address("runs.json"))], live=True)


def _review_cards(review: Facts) -> list[Markup]:
    about = f"{review_scope(review)} Rows are the truth, and columns the prediction."
    roomy = any(x["input"]["kind"] != "image" for x in review["mistakes"])
    figures = [
        tag(
            "figure",
            shown(look_from(x["input"])),
            tag(
                "figcaption",
                tag("b", x["truth"]),
                tag("div", f"taken for {x['guess']}, {x['probability']:.0%}", class_="quiet"),
                tag("div", f"at {x['positions']:,} positions", class_="quiet")
                if "positions" in x
                else "",
                tag("div", x.get("origin") or f"sample {x['sample']}", class_="origin"),
            ),
            class_="sample" if roomy else None,
        )
        for x in review["mistakes"]
    ]
    gallery = tag("div", figures, class_="gallery roomy scroll tall" if roomy else "gallery")
    picture = as_svg(confusion_drawing(review))
    return [
        card("Confusion matrix", tag("p", about, class_="quiet"), picture, key="confusion"),
        card("Worst mistakes", gallery if figures else tag("p", "None."), key="mistakes"),
    ]


def _comparison(rows: Sequence[Row], root: Path, view: View, at: str | None) -> list[Markup]:
    """`at` names the run whose page this is on; it is "" for the overview, and None in a file."""
    chosen, first = chosen_runs(rows, view.picks), ("run", "state", "valid/accuracy", "valid/loss")
    if view.sort:
        rows = sorted_rows(rows, view.sort.removeprefix("-"), descending=view.sort[0] == "-")
    leading = [key for key in first if any(key in row for row in rows)]
    columns, lines = as_table([dict.fromkeys(leading) | row for row in rows])
    for row, line in zip(rows, lines, strict=True):
        name, line[1] = row["run"], panel.state_badge(row["state"])
        if at is not None:
            box = _tick_box(row, is_ticked=name in chosen)
            line[0] = tag("span", box, " ", tag("a", line[0], href=address("run", name=name)))
    header = columns if at is None else [_sorter(column, view, at) for column in columns]
    listing = tag("div", table(header, lines), class_="scroll tall")
    if at is not None:
        kept = {"name": at or None, "sort": view.sort or None, "pick": ""}  # none may be ticked
        hidden = [
            tag("input", type="hidden", name=k, value=x) for k, x in kept.items() if x is not None
        ]
        listing = tag("form", hidden, listing, autocomplete="off")
    charts = compared_charts(chosen, root)
    return [*panel.chart_cards(charts, "compared"), card("Runs", listing, key="runs", wide=True)]


def _tick_box(row: Row, *, is_ticked: bool) -> Markup:
    return tag(
        "input",
        type="checkbox",
        name="pick",
        value=row["run"],
        checked="" if is_ticked else None,
        disabled=None if _has_curves(row) else "",
        aria_label="plot",
    )


def _has_curves(row: Row) -> bool:
    """A pruned or failed trial keeps no epochs."""
    return row["state"] == "running" or bool(row.get("epochs done") or row.get("members"))


def _sorter(column: str, view: View, at: str) -> Markup:
    """A heading that sorts by its column, or turns that order round."""
    arrow = {column: " ↑", f"-{column}": " ↓"}.get(view.sort, "")
    sort = f"-{column}" if view.sort == column else column
    target = address("run" if at else "", name=at or None, sort=sort, pick=view.picks)
    return tag("a", column, arrow, href=f"{target}#runs", class_="sorted" if arrow else None)


def chosen_runs(rows: Sequence[Row], picks: Sequence[str]) -> list[str]:
    """Those to plot. With no picks: any that are running, and then the best."""
    drawable = filter(_has_curves, rows)
    ranks = {x["run"]: (x["state"] != "running", x.get("valid/loss") or 1e300) for x in drawable}
    if picks:
        return sorted(name for name in ranks if name in picks)
    return sorted(sorted(ranks, key=ranks.__getitem__)[:COLOURS])


def compared_charts(names: Sequence[str], root: Path) -> list[Chart]:
    """Each run keeps its place among the lines, and so its colour."""
    curves: dict[str, dict[str, Any]] = {}
    for name in names:
        epochs = epochs_of(root / name)
        for chart in training_charts(epochs):
            for mode, points in chart.lines:
                if mode == "valid" or chart.title == "loss":
                    curves.setdefault(f"{mode} {chart.title}", {})[name] = points
    return [
        Chart(title, "epoch", [Line(name, own.get(name, ())) for name in names])
        for title, own in list(curves.items())[:6]
    ]
