from pathlib import Path

import pytest

from mokosh.engine import InputError
from mokosh.launcher.config import resolve


def build(
    lr=0.1,
    epochs=5,
    name="run",
    fast=False,
    sizes=(1, 2),
    model={"width": 8, "drop": {"rate": 0.5}},  # noqa: B006
    extra={},  # noqa: B006
    anything=None,
    picture="{epoch}.png",
    folder=Path("a"),
):
    pass


def config(*settings, **files):
    for name, text in files.items():
        Path(name.replace("_", ".")).write_bytes(text if isinstance(text, bytes) else text.encode())
    return resolve(build, [*settings, *(name.replace("_", ".") for name in files)])


def test_defaults_then_files_in_order_then_assignments():
    found = config(
        "model.drop.rate=0",
        a_yaml="lr: 1e-3\nepochs: 1\nmodel: {drop: {rate: 0.2}}",
        b_json='{"epochs": 2, "name": "j"}',
        c_toml='name = "t"\n[model]\nwidth = 3',
        d_yml="# nothing",
    )
    assert (found["lr"], found["epochs"], found["name"]) == (0.001, 2, "t")
    assert found["model"] == {"width": 3, "drop": {"rate": 0}}
    assert config()["model"] == {"width": 8, "drop": {"rate": 0.5}}


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("lr=1e-3", 0.001),
        ("epochs=1e2", 100),
        ("epochs=010", 10),
        ("name=2024", "2024"),
        ("name=a=b: #c", "a=b: #c"),
        ("fast=yes", True),
        ("fast=False", False),
        ("sizes=[3, 4e0]", (3, 4.0)),
        ("sizes.1=7", (1, 7)),
        ("extra.a.b=1", {"a": {"b": 1}}),
        ("anything=null", None),
        ("anything=no", "no"),
        ("anything=2024-01-02", "2024-01-02"),
        ("anything=C:\\data #1", "C:\\data #1"),
        ("anything=__import__('os').getpid()", "__import__('os').getpid()"),
        ("anything={a: 1}", {"a": 1}),
        ("anything={model/drop}", {"rate": 0.5}),
        ("epochs={sizes/1}", 2),
        ("name=w{model/width}-{lr}-{{x}}", "w8-0.1-{x}"),
        ("anything={name}/{epochs}", "run/5"),
        ("anything={picture}", "{epoch}.png"),
        ("folder=b/c", Path("b/c")),
    ],
)
def test_values(setting, value):
    found = config(setting)[setting.split("=")[0].split(".")[0]]
    assert found == value and type(found) is type(value)


def test_references_see_the_final_values_and_need_no_quotes_in_yaml():
    found = config("model.width=32", a_yaml="epochs: {model/width}\nname: 'x{epochs}'")
    assert (found["epochs"], found["name"]) == (32, "x32")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding):
    texts = {"a_yaml": "name: é\r\n", "b_json": '{"name": "é"}\r\n', "c_toml": 'name = "é"\r\n'}
    for name, text in texts.items():
        assert config(**{name: text.encode(encoding)})["name"] == "é"


BOMB = "extra:\n  a0: &a0 [1]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)
DOUBLING = [f"extra.a{n + 1}={{extra/a{n}}}{{extra/a{n}}}" for n in range(40)]


@pytest.mark.parametrize(
    ("settings", "files", "message"),
    [
        (["epoch=1"], {}, 'no setting "epoch". Did you mean "epochs"'),
        (["model.drop.rat=1"], {}, 'Did you mean "model.drop.rate"'),
        ([], {"a_yaml": "model: {widht: 1}"}, 'a.yaml: .* Did you mean "model.width"'),
        (["lr=fast"], {}, "\"lr\" must be a number with no quotes, not 'fast'"),
        (["lr=0,1"], {}, '"lr" must be a number'),
        (["lr="], {}, "lr= has no value"),
        (["lr.x=1"], {}, '"lr" must be a number'),
        (["fast=maybe"], {}, "true or false"),
        (["sizes=3,4"], {}, "must be a list"),
        (["sizes.2=1"], {}, "no place in a list of 2"),
        (["sizes=[1,"], {}, r"sizes=\[1,"),
        (["name={model/with}"], {}, 'Did you mean "model/width"'),
        (["name={anything}", "anything={name}"], {}, "name -> anything -> name"),
        (["extra.a0=x", *DOUBLING], {}, "grows past"),
        (["absent.yaml"], {}, "cannot read absent.yaml"),
        (["lr"], {}, "neither key=value nor"),
        ([], {"a_yaml": "lr: 1\n\tepochs: 2"}, "a.yaml, line 2"),
        ([], {"a_yaml": "lr: 1\nlr: 2"}, "a.yaml, line 2: found duplicate key"),
        ([], {"a_json": '{"lr": 1, "lr": 2}'}, "given twice"),
        ([], {"a_toml": "lr = "}, "a.toml: Invalid value"),
        ([], {"a_yaml": "- 1"}, "must hold keys with values"),
        ([], {"a_yaml": b"lr: 1\nname: \xe9"}, "line 2: this is not UTF-8"),
        ([], {"a_yaml": "lr: !!python/object/apply:os.getpid []"}, "a.yaml, line 1: could not"),
        ([], {"a_yaml": BOMB}, "up to 100,000 values"),
        ([], {"a_yaml": "extra: &a [*a]"}, "nested up to 32"),
        ([], {"a_json": "[" * 100_000}, "nested up to 32"),
        ([], {"a_json": " " * 2_000_000}, "up to 1 MiB"),
    ],
)
def test_mistakes_are_named(settings, files, message):
    with pytest.raises(InputError, match=message):
        config(*settings, **files)


def test_required_and_open_arguments():
    with pytest.raises(InputError, match=r"no default for \"data\"\. Pass data=VALUE"):
        resolve(lambda data: None, [])
    assert resolve(lambda data, **more: None, ["data=d", "new=1"]) == {"data": "d", "new": 1}
