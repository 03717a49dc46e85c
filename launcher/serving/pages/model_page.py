"""The page of `mokosh serve`: what the model takes and gives, a form to try it, and a curl line."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from mokosh.engine.display.markup import card, table, tag
from mokosh.engine.display.page import Page
from mokosh.engine.shell import join_command
from mokosh.loaders.media.decoder import Decoder
from mokosh.units import Model

from ..offers import (
    MEDIA_TYPES,
    columns_of,
    example_cell,
    example_sample,
    file_decoder,
    sample_shapes,
)

MOST_FIELDS = 100  # a wider table is tried as JSON
MOST_CLASSES, MOST_VALUES = 1000, 12  # that are listed: of the model, and of one column
LONGEST_CURL_BODY = 4000
_EXAMPLE_FILES = {"image": "photo.jpg", "sound": "sound.wav", "video": "clip.mp4"}


def model_page(members: Sequence[Model], title: str, url: str, *, has_token: bool) -> Page:
    """`url` is the server's, as the browser knows it."""
    model = members[0]
    decoder, sample = file_decoder(model), example_sample(model)
    body = None if sample is None else json.dumps({"input": [sample]}, ensure_ascii=False)
    answer = tag(
        "div", tag("p", "It will be shown here.", class_="quiet"), id="answer", role="status"
    )
    line = tag("pre", _curl(url, decoder, body, has_token), class_="prose")
    cards = [
        card("It takes", _takes(model, decoder), key="takes"),
        card("It gives", _gives(members), key="gives"),
        tag(
            "div",
            card("Try it", _form(model, decoder, body)),
            card("Answer", answer),
            class_="charts",
        ),
        card("From a terminal", line, tag("button", "Copy", id="copy"), key="curl", wide=True),
    ]
    return Page(title, cards, [("OpenAPI", "./openapi.json"), ("Health", "./health")])


def _takes(model: Model, decoder: Decoder | None) -> list[Markup]:
    if columns := columns_of(model):
        rows = [[_label(x), x["kind"], _values(x)] for x in columns]
        listing = tag("div", table(["column", "kind", "values"], rows), class_="scroll short")
        count = "one column" if len(rows) == 1 else f"{len(rows):,} columns"
        return [tag("p", f"Rows of a table, of {count}. Any cell may be empty."), listing]
    if decoder is not None:
        return [tag("p", _about_files(decoder))]
    if model.tokenizer is not None:
        return [tag("p", "Texts, or lists of their tokens' ids.")]
    description, rows = model.description, []
    for key, shape in sample_shapes(model).items():
        free = [0] if description.sequences else description.open_axes.get(key, ())
        lengths = ["any" if axis in free else str(x) for axis, x in enumerate(shape)]
        rows.append([key, " x ".join(lengths) or "one value"])
    about = tag("p", "Numbers in nested lists, on the scale of the data that it was trained on.")
    return [about, table(["input", "shape"], rows)]


def _about_files(decoder: Decoder) -> str:
    if rate := decoder.reading.get("sample_rate"):
        return f"Sound files. Each is brought to {decoder.shape[0] / rate:.3g} s at {rate:,} Hz."
    shape = " x ".join(map(str, decoder.shape))
    return f"{decoder.noun.capitalize()} files of any size. Each is brought to {shape} values."


def _label(column: Mapping[str, Any]) -> str:
    return str(column["name"] or f"column {column['place']}")


def _values(column: Mapping[str, Any]) -> str:
    if column["kind"] == "boolean":
        return "true, false"
    if column["kind"] != "text":
        return f"such as {example_cell(column)}"
    known = [*filter(None, column["categories"])]
    rest = f", and {len(known) - MOST_VALUES:,} more" if known[MOST_VALUES:] else ""
    return ", ".join(known[:MOST_VALUES]) + rest or "any text"


def _gives(members: Sequence[Model]) -> list[Markup]:
    classes, shape = members[0].classes, members[0].description.target_shape
    mean = f" It is the mean of {len(members)} models." if len(members) > 1 else ""
    if classes is None:
        what = "the network's outputs" if shape is None else "one number"
        if shape and shape != (1,):
            what = f"{' x '.join(map(str, shape))} numbers"
        return [tag("p", f"For each sample, {what}.{mean}")]
    each = "position" if shape else "sample"
    text = f"For each {each}, one of {len(classes):,} classes, and the probability of each.{mean}"
    names = [tag("span", name, class_="chip") for name in classes[:MOST_CLASSES]]
    return [tag("p", text), tag("div", names, class_="scroll short")]


def _form(model: Model, decoder: Decoder | None, body: str | None) -> Markup:
    columns = columns_of(model)
    fields: list[Markup] = []
    if decoder is not None:
        kinds, label = MEDIA_TYPES[decoder.noun], f"{decoder.noun.capitalize()} files"
    else:
        kinds, label = ".json", "Or a file with a request's JSON"
        if 0 < len(columns) <= MOST_FIELDS and all(column["name"] for column in columns):
            fields = [_field(column) for column in columns]
        elif model.tokenizer is not None:
            fields = [_area("Text", "text", example_sample(model))]
        else:
            fields = [_area("JSON", "json", body or '{"input": []}')]
    several = None if decoder is None else ""
    file = tag("input", type="file", name="file", accept=kinds, multiple=several)
    fields.append(tag("label", tag("span", label), file, class_="whole"))
    return tag("form", tag("div", fields, class_="fields"), tag("button", "Predict"), id="try")


def _area(label: str, name: str, text: str) -> Markup:
    return tag(
        "label", tag("span", label), tag("textarea", text, name=name, rows=5), class_="whole"
    )


def _field(column: Mapping[str, Any]) -> Markup:
    kind, value = column["kind"], example_cell(column)
    marks = {"data_column": column["name"], "data_kind": kind}
    if kind == "boolean":
        words = (json.dumps(value), json.dumps(not value), "")
        control = tag("select", (tag("option", word) for word in words), **marks)
    elif kind == "number":
        control = tag("input", type="number", step="any", value=str(value), **marks)
    else:
        known = f"values-{column['place']}"
        options = (tag("option", value=x) for x in column.get("categories", ()) if x)
        control = tag("input", value=value, list=known, **marks) + tag(
            "datalist", options, id=known
        )
    return tag("label", tag("span", column["name"]), control)


def _curl(url: str, decoder: Decoder | None, body: str | None, has_token: bool) -> str:
    if decoder is not None:
        data = ["--data-binary", f"@{_EXAMPLE_FILES[decoder.noun]}"]
    else:
        data = ["-d", body if body and len(body) <= LONGEST_CURL_BODY else "@request.json"]
    token = ' -H "Authorization: Bearer $MOKOSH_TOKEN"' if has_token else ""
    return join_command(["curl", f"{url}/predict", *data]) + token
