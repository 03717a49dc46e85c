"""The status page, the dashboard, the explorer and the reports, in a real browser."""

import base64
import http.client
import io
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import in_process, mokosh, serving, until

from mokosh.engine.runs.status import read_status
from mokosh.units import Model

SCRIPT = Path(__file__).with_name("watched_script.py")
OWN = runpy.run_path(str(SCRIPT))
HOSTILE, TOKEN = OWN["HOSTILE"], "0123456789abcdef"
QUIET = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"),
    *("--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"),
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    """Nothing may be fetched from elsewhere, no script may fail, and no text may become markup."""
    page, trouble = browser.new_page(), []
    page.on("pageerror", trouble.append)
    own = ("http://127.0.0.1:", "data:", "file:")
    page.on("request", lambda x: x.url.startswith(own) or trouble.append(x.url))
    yield page
    assert not trouble and page.locator("img").count() == 0
    page.close()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, options in ((HOSTILE, []), ("search", ["--optimize", 3, "--no-prune"])):
        done = mokosh("run", SCRIPT, "--out", root / name, *options)
        assert done.returncode == 0, done.stderr
    return root


def get(port, path, **headers):
    line = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    line.request("GET", path, headers=headers)
    response = line.getresponse()
    found = response.status, response.read()
    line.close()
    return found


def started(*options):
    command = [sys.executable, "-m", "mokosh.launcher", "run", SCRIPT, "holds=true", "--out", "run"]
    return subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_live_run_is_watched_to_its_end(page):
    with started("--web-status", "--web-port", "0") as process:
        try:
            page.goto(next(x for x in process.stdout if "status page" in x).split()[-1])
            summary, loss = page.locator("#summary"), page.locator("#charts .card").first
            expect(summary).to_contain_text("6 of 15")
            expect(summary.locator(".badge")).to_have_text("running")
            expect(loss.locator("circle")).to_have_count(4)
            expect(page.locator("#confusion")).to_contain_text("on 50 validation samples")
            expect(page.locator("#graph g", has_text="Dense").first).to_contain_text("numpy")
            expect(page.locator("#log")).to_contain_text(HOSTILE)
        finally:
            Path("go").touch()
        expect(summary.locator(".badge")).to_have_text("finished")
        expect(loss.locator("circle")).to_have_count(10)
        assert process.wait(60) == 0
    results = json.loads(Path("run/result.json").read_text())
    expect(summary).to_contain_text(f"{results['test']['accuracy']:.2%}")
    expect(page.locator("#notice")).to_contain_text("mokosh dashboard")


HIDDEN = """Object.defineProperty(document, "hidden", {value: true}); window.setTimeout = () => 0"""


def opened(page, process):
    page.goto(next(x for x in process.stdout if "status page" in x).split()[-1])
    return page.locator("#summary")


def test_a_hidden_tab_whose_timers_sleep_sees_a_search_end(page):
    page.add_init_script(HIDDEN)
    with started("--web-status", "--web-port", "0", "--optimize", "2") as process:
        try:
            summary = opened(page, process)
            until(lambda: (x := read_status(Path("run"))) and x["seconds"] > 0.5, 30)
            page.reload()
            expect(summary).to_contain_text("Trials0 of 2")
            expect(summary).not_to_contain_text("Time so far0.0 s")
        finally:
            Path("go").touch()
        assert "to see the page again: mokosh dashboard" in process.communicate(timeout=60)[0]
    best = json.loads(Path("run/result.json").read_text())["best"]
    expect(summary.locator(".badge")).to_have_text("finished")
    for text in ("2 of 2", f"trial {best['number']}", f"{best['value']:.2%}"):
        expect(summary).to_contain_text(text)
    expect(page.locator("#notice code")).to_have_text(f"mokosh dashboard {Path('run').absolute()}")


@pytest.mark.slow
def test_an_ensemble_shows_its_progress_and_its_end(page):
    with started("--web-status", "--web-port", "0", "--ensemble", "2") as process:
        try:
            summary = opened(page, process)
            expect(summary).to_contain_text("Members0 of 2")
            expect(summary).not_to_contain_text("Time so far0.0 s")
        finally:
            Path("go").touch()
        expect(summary.locator(".badge")).to_have_text("finished")
        assert process.wait(60) == 0
    members = json.loads(Path("run/result.json").read_text())["members"]
    mean = np.mean([x["epochs"][x["best_epoch"] - 1]["valid"]["accuracy"] for x in members])
    expect(summary).to_contain_text(f"Mean validation accuracy{mean:.2%}")
    expect(summary).to_contain_text("Members2 of 2")


@pytest.mark.slow
def test_the_page_of_a_killed_run_does_not_go_on_saying_running(page):
    with started("--web-status", "--web-port", "0") as process:
        try:
            badge = opened(page, process).locator(".badge")
            expect(badge).to_have_text("running")
        finally:
            process.kill()
    expect(badge).to_have_text("unknown")
    expect(page.locator("#notice")).to_contain_text("gone without a word")


def test_a_killed_run_is_lost_and_goes_on_with_its_curve(capsys):
    with started("--snapshot-epochs", "1") as process:
        until(lambda: (x := read_status(Path("run"))) and x["progress"]["done"] == 6)
        assert read_status(Path("run"))["state"] == "running"
        process.kill()
    before = read_status(Path("run"))
    assert before["state"] == "lost" and before["curve"]
    assert in_process(capsys, "run", SCRIPT, "--out", "run", "--resume")[0] == 0
    after = read_status(Path("run"))
    assert after["state"] == "finished" and after["curve"][0] == before["curve"][0]


@pytest.mark.slow
def test_the_review_is_of_the_saved_model(runs):
    review = json.loads((runs / HOSTILE / "review.json").read_text())
    scenes, model = OWN["Scenes"](), Model.load(runs / HOSTILE)
    samples = [scenes[at] for at in range(90, 140)]
    chances = model.probabilities(np.array([x["x"] for x in samples]))
    truths, counts = [model.classes.index(x["y"]) for x in samples], np.zeros((3, 3), int)
    np.add.at(counts, (truths, chances.argmax(1)), 1)
    assert review["confusion"] == counts.tolist() and 0 < np.trace(counts) < 50
    worst = review["mistakes"][0]
    assert worst["sample"] == 90 + chances[range(50), truths].argmin()
    assert base64.b64decode(worst["input"]["value"]) == scenes[worst["sample"]]["x"].tobytes()


def test_the_dashboard_compares_runs_and_trials_on_any_screen(page, runs):
    with serving("dashboard", runs) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("#compared .legend").first).to_contain_text("search")
        page.get_by_role("link", name="search").click()
        legend = page.locator("#compared .legend").first.locator("span")
        expect(legend).to_have_count(3)
        page.get_by_role("checkbox").nth(1).uncheck()
        expect(legend).to_have_text([re.compile("0001"), re.compile("0003")])
        page.get_by_role("link", name="search/trials/0002").click()
        expect(page.locator("#settings")).to_contain_text("lr")
        page.get_by_role("link", name="All runs").click()
        page.get_by_role("link", name=HOSTILE).click()
        expect(page.locator("h1")).to_have_text(HOSTILE)
        expect(page.locator("#mistakes")).to_contain_text(HOSTILE)

        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        shades = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            shades.append(np.mean(Image.open(io.BytesIO(page.screenshot())).convert("L")))
        assert shades[0] > 200 and shades[1] < 60


def changed(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.slow
def test_rows_are_of_each_runs_best_model_and_name_what_differs(runs, capsys):
    shutil.copytree(runs, "runs")
    trials = json.loads(Path("runs/search/result.json").read_text())
    other = SCRIPT.read_text().replace("[Dense(3)]", "[Dense(5), Dense(3)]")
    Path("other.py").write_text(other.replace("SGD(lr)", "SGD(lr, 0.5)"))
    words = ["run", "other.py", "lr=0.002", "--ensemble", 2, "--out", "runs/pair"]
    assert in_process(capsys, *words)[0] == 0

    def rows(*paths):
        return {x["run"]: x for x in json.loads(in_process(capsys, "runs", *paths, "--json")[1])}

    ended = rows("runs")
    one, search, pair = (ended[f"runs/{name}"] for name in (HOSTILE, "search", "pair"))
    assert search["lr"] == trials["best"]["settings"]["lr"]
    assert search["valid/accuracy"] == trials["best"]["value"]
    each = [x["valid/accuracy"] for x in rows("runs/pair/members").values()]
    assert pair["valid/accuracy"] == pytest.approx(np.mean(each)) and pair["members"] == 2
    assert [
        (x["script"], x["network"].count("Dense"), x["solver/momentum"]) for x in (one, pair)
    ] == [
        (SCRIPT.name, 1, 0),
        ("other.py", 2, 0.5),
    ]

    for path in Path("runs").glob("*/result.json"):  # as if each had been stopped
        path.unlink()
    with Path("runs", HOSTILE, "metrics.jsonl").open("a") as file:
        print(json.dumps({"epoch": 6, "valid": {"accuracy": 0.01, "loss": 9}}), file=file)
    for name, row in rows("runs").items():
        keys = ("lr", "best_epoch", "valid/accuracy", "valid/loss")
        assert [row.get(key) for key in keys] == [ended[name].get(key) for key in keys]
    for number, state in enumerate(("pruned", "failed"), 1):
        changed(Path(f"runs/search/trials/{number:04}/result.json"), trial={"state": state})
    states = [x["state"] for x in rows("runs/search/trials").values()]
    assert states == ["pruned", "failed", "finished"]


@pytest.mark.slow
def test_each_ticked_run_has_a_curve_and_a_network_is_a_column_only_if_it_is_news(
    page, runs, capsys
):
    shutil.copytree(runs / "search/trials/0001", "runs/pruned")
    Path("runs/pruned/result.json").write_text('{"trial": {"state": "pruned"}}')
    assert in_process(capsys, "run", SCRIPT, "--ensemble", 2, "--out", "runs/pair")[0] == 0
    members = json.loads(Path("runs/pair/result.json").read_text())["members"]
    last = np.mean([x["epochs"][-1]["train"]["loss"] for x in members])
    with serving("dashboard", "runs") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("#compared .legend").first).to_have_text(f"pair {last:.4g}")
        expect(page.locator("input[value=pruned]")).to_be_disabled()
        expect(page.locator("input:checked")).to_have_count(1)

    def has_network_column():
        return "network" in in_process(capsys, "runs", "alike")[1].splitlines()[0]

    for width in (8, 16):
        folder = Path(shutil.copytree(runs / HOSTILE, f"alike/{width}"))
        setup = read_status(folder)["setup"] | {"network": f"Dense({width})"}
        changed(folder / "status.json", setup=setup)
        changed(folder / "run.json", id=str(width), config={"width": 8})
    assert has_network_column()
    changed(Path("alike/16/run.json"), config={"width": 16})
    assert not has_network_column()
    assert json.loads(in_process(capsys, "runs", "alike", "--json")[1])[0]["network"]


def test_a_search_under_way_shows_its_best_so_far_and_a_failed_one_its_whole_error(page, runs):
    folder = Path(shutil.copytree(runs / "search", "search"))
    best = json.loads((folder / "result.json").read_text())["best"]
    (folder / "result.json").unlink()
    elsewhere = {"host": "another machine"}
    changed(folder / "status.json", state="running", process=elsewhere, time=time.time())
    error = "cannot read " + "/a long folder" * 20 + "/flowers.csv."
    with serving("dashboard", folder) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        leader = f"Best so fartrial {best['number']}Validation accuracy{best['value']:.2%}"
        expect(page.locator("#summary")).to_contain_text(leader)
        changed(folder / "status.json", state="failed", error=error)
        expect(page.locator("#summary .warning")).to_have_text(error)


@pytest.mark.slow
def test_columns_sort_any_number_of_runs_is_plotted_and_nothing_is_cut_alike(page, runs):
    path = "/data/" + "a long folder/" * 8 + "flowers.csv"
    for number in range(10):
        folder = Path(shutil.copytree(runs / HOSTILE, f"runs/{number}"))
        changed(folder / "run.json", config={"width": 2 ** (number * 3 % 10), "data": path})
    names = [f"Labrador retriever, {x:02}, seen from the side" for x in range(19)]
    review = {
        "classes": [*names, "(all others)"],
        "confusion": (9 * np.eye(20, dtype=int)).tolist(),
    }
    changed(Path("runs/0/review.json"), **review, mistakes_among_others=4)
    changed(Path("runs/1/review.json"), **review)
    with serving("dashboard", "runs") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        legend = page.locator("#compared .legend").first.locator("span")
        expect(legend).to_have_count(8)
        page.locator("input[type=checkbox]:not(:checked)").first.check()
        expect(legend).to_have_count(9)
        for order in ("0741852963", "3692581470"):
            page.get_by_role("link", name="width").click()
            expect(page.locator("#runs tbody a")).to_have_text([*order])
        expect(page.locator("input:checked")).to_have_count(9)

        page.goto(f"http://127.0.0.1:{port}/run?name=0")
        expect(page.locator("#settings")).to_contain_text(path)
        labels = page.locator("#confusion text[text-anchor=end]").all_text_contents()
        assert len({*labels}) == 20 and "07" in labels[7]
        assert page.locator("#confusion .name").all_text_contents()[-2:] == ["5", "4"]
        expect(page.locator("#confusion .miss")).to_have_count(1)
        page.goto(f"http://127.0.0.1:{port}/run?name=1")
        expect(page.locator("#confusion .hit")).to_have_count(19)


def test_json_guards_and_damaged_runs(runs):
    shutil.copytree(runs, "runs")
    for name, text in (("status.json", "{"), ("review.json", '{"format": "review", "version": 1}')):
        shutil.copytree(runs / HOSTILE, f"runs/bad-{name}")
        Path(f"runs/bad-{name}/{name}").write_text(text)
    Path("runs/broken").mkdir()
    Path("runs/broken/run.json").write_text("[]")
    shutil.copytree(runs / HOSTILE, "outside")
    with serving("dashboard", "runs", MOKOSH_TOKEN=TOKEN) as port:
        password = base64.b64encode(f"any:{TOKEN}".encode()).decode()
        ours = {"Authorization": f"Bearer {TOKEN}"}
        assert get(port, "/")[0] == get(port, "/runs.json", Authorization="Basic ?")[0] == 401
        assert get(port, "/", Authorization=f"Basic {password}")[0] == 200
        assert get(port, "/", Host="example.invalid", **ours)[0] == 403
        assert get(port, "/", Origin="http://example.invalid", **ours)[0] == 403
        rows = json.loads(get(port, "/runs.json", **ours)[1])["runs"]
        assert {x["run"]: x["state"] for x in rows}.items() >= {
            "search": "finished",
            "broken": "damaged",
        }.items()
        facts = json.loads(get(port, "/run.json?name=bad-status.json", **ours)[1])
        assert len(facts["epochs"]) == 5 and "status.json is damaged" in facts["problems"][0]
        assert get(port, "/run?name=bad-review.json", **ours)[0] == 422
        for name in (
            "../outside",
            Path("outside").absolute(),
            "search/../../outside",
            "%00",
            "%ff",
        ):
            assert get(port, f"/run.json?name={name}", **ours)[0] == 404


def pixels_of(picture):
    data = base64.b64decode(picture.locator("image").get_attribute("href").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(data)))


def test_the_explorer_filters_pages_and_shows_each_kind_before_and_after(page):
    with serving("explore", SCRIPT, "flips=true") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        samples = page.locator(".sample")
        first, x = samples.first, OWN["Scenes"]()[0]["x"]
        before, after = first.get_by_label("x: image").all()
        assert (pixels_of(before) == x).all() and (pixels_of(after) == x[:, ::-1]).all()
        assert [float(x.locator("rect").get_attribute("x")) for x in (before, after)] == [0, 8]
        masks = [pixels_of(x) for x in first.get_by_label("mask: mask").all()]
        assert (masks[0] == masks[1][:, ::-1]).all() and len(np.unique(masks[0][..., 0])) == 2
        expect(first.get_by_label("pulse: series").first).to_be_visible()
        expect(first.locator(".prose")).to_have_text(HOSTILE)

        page.get_by_role("link", name="Next").click()
        expect(first).to_contain_text("#24, train")
        page.get_by_label("Split").select_option("test")
        expect(samples).to_have_count(10)
        page.get_by_label("Class").select_option(label="dog")
        expect(samples.locator("figcaption")).to_have_text(
            [f"#{at}, test · dog" for at in (143, 146, 149)]
        )
        assert [get(port, f"/?{x}")[0] for x in ("page=x", "class=3", "split=y", "page=99")] == [
            400,
            422,
            422,
            200,
        ]


@pytest.mark.slow
def test_the_explorer_shows_a_tables_cells_and_a_damaged_image(page):
    Path("t.csv").write_text(
        "size,soil,day,kind\n" + "1.5,<b>clay,2026-01-31,a\n,sand,2026-02-01,b\n2,sand,,a\n" * 4
    )
    with serving("explore", "t.csv") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        cells = page.locator(".sample").first.locator("td")
        expect(cells).to_have_text(["size", "1.5", "soil", "<b>clay", "day", "2026-01-31"])
    for name in ("a", "b"):
        Path("images", name).mkdir(parents=True)
    Image.new("RGB", (9, 9)).save("images/a/1.png")
    Path("images/b/<i>.png").write_text("no image")
    with serving("explore", "images") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator(".warning")).to_contain_text("<i>.png is damaged")


def explored(page, port, query=""):
    page.goto(f"http://127.0.0.1:{port}/{query}")
    return page.locator(".sample")


@pytest.mark.slow
def test_a_table_stays_a_table_with_exact_values_its_rows_and_what_was_left_out(page):
    answers = np.random.default_rng(0).integers(1, 6, (60, 36))
    long = "How content are you with the way in which your last request was dealt with " * 2
    lines = [",".join([long, *(f"q{at}" for at in range(35)), "same", "kind"])]
    lines += [",".join([*map(str, row), "7", "aab"[at % 3]]) for at, row in enumerate(answers)]
    lines[2] = lines[2][:-1]  # it has no label
    Path("survey.csv").write_text("\n".join(lines))
    with serving("explore", "survey.csv") as port:
        second = explored(page, port).nth(1)
        expect(second.locator(".origin")).to_have_text("survey.csv, data row 3")
        values = second.locator("td:nth-child(2)")
        expect(values).to_have_text([*map(str, answers[2])])
        cell, whole = values.first.bounding_box(), second.bounding_box()
        assert cell["x"] + cell["width"] <= whole["x"] + whole["width"]
        for note in ('one value throughout: "same"', "no target was named", "classification"):
            expect(page.locator("#notes")).to_contain_text(note)
        expect(page.locator("#classes td")).to_have_text(["a", "39", "b", "20"])

        page.get_by_label("Page").fill("3")
        page.get_by_role("button", name="Go").click()
        expect(page.locator(".sample")).to_have_count(11)
        page.get_by_label("Class").select_option(label="b")
        expect(page.locator("#count")).to_have_text("20 samples")
        page.go_back()
        expect(page.locator("#count")).to_have_text("59 samples")
        expect(page.get_by_label("Class")).to_have_value("")
    rows = "".join(f"{1235568 + at * at},0.1234567891,{98765432.25 + at}\n" for at in range(1, 30))
    Path("t.csv").write_text("amount,share,price\n1235568,0.5,123456789.5\n" + rows)
    with serving("explore", "t.csv") as port:
        values = explored(page, port).locator("td:nth-child(2)").all_text_contents()
        assert values[:5] == ["1235568", "0.5", "123456789.5", "1235569", "0.1234567891"]


FAILING = """
import numpy as np
from mokosh.loaders import Dataset, FullBatchLoader, SequenceLoader, open_dataset
from mokosh.units import Dense, Trainer

class Signals(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        x = np.zeros(5000)
        x[37::100], x[2000:2030] = 7 + index // (index - 2) * 0, np.nan
        return {"x": x, "y": index % 2}

def build(data="signals"):
    if data == "texts":
        loader = SequenceLoader(["so very good", "very bad"] * 4, ["yes", "no"] * 4)
    else:
        loader = FullBatchLoader(Signals() if data == "signals" else open_dataset(data))
    return Trainer(loader, [Dense(2)])
"""


@pytest.mark.slow
def test_signals_keep_spikes_and_gaps_texts_are_texts_and_a_failure_has_its_own_card(page):
    Path("net.py").write_text(FAILING)
    with serving("explore", "net.py") as port:
        samples = explored(page, port)
        expect(samples.nth(2)).to_contain_text(re.compile(r"ZeroDivisionError.*net.py, line 12"))
        expect(samples.locator("svg")).to_have_count(5)
        expect(samples.first.locator("text")).to_have_text(["0", "7", "0", "4,999"])
        lines = [x.get_attribute("points") for x in samples.first.locator("polyline").all()]
        tops = {x for x, y in re.findall(r"(\S+),(\S+)", " ".join(lines)) if y == "6.0"}
        spikes = (np.diff(sorted(map(float, tops))) > 2).sum() + 1
        assert spikes == 50 and len(lines) > 1
    with serving("explore", "net.py", "data=texts") as port:
        expect(explored(page, port).locator(".prose").first).to_have_text("so very good")


@pytest.mark.slow
def test_a_damaged_first_photo_is_shown_or_skipped_and_a_dark_one_stays_dark(page):
    Path("net.py").write_text(FAILING)
    for at in range(8):
        Path("photos", "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (9, 12, 20)).save(f"photos/{'ab'[at % 2]}/{at}.png")
    Path("photos/a/0.png").write_text("no image")
    for words in (["photos"], ["net.py", "data=photos"]):
        with serving("explore", *words) as port:
            samples = explored(page, port)
            expect(samples.first.locator(".warning")).to_contain_text("0.png is damaged")
            expect(samples.nth(1).locator(".origin")).to_have_text(str(Path("photos/a/2.png")))
            expect(page.locator("#classes td")).to_have_text(["a", "4", "b", "4"])
            for picture in samples.nth(1).locator("svg").all():
                assert pixels_of(picture).max() == 20
    with serving("explore", "net.py", "data=photos", "--skip-bad") as port:
        expect(explored(page, port)).to_have_count(7)
        expect(page.locator("#notes")).to_contain_text("0.png is damaged")


@pytest.mark.slow
def test_a_tone_is_an_even_band_and_can_be_played(page):
    tone = 0.5 * np.sin(np.arange(16_000) * (2 * np.pi * 500 / 16_000))
    for at in range(4):
        Path("sounds", "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"sounds/{'ab'[at % 2]}/{at}.wav", tone, 16_000)
    with serving("explore", "sounds") as port:
        first = explored(page, port).first
        plot = first.get_by_label("x: sound")
        expect(plot.locator("text")).to_have_text(["-0.5", "0.5", "0", "1 s"])
        points = plot.locator("polyline").get_attribute("points")
        assert {*re.findall(r",(\S+)", points)} == {"6.0", "92.0"}
        loading = "x => { x.muted = true; return x.play().then(() => x.duration) }"
        assert first.locator("audio").evaluate(loading) == 1
        with wave.open(io.BytesIO(get(port, "/sound?sample=0")[1])) as file:
            heard = np.frombuffer(file.readframes(16_000), np.int16) / 32767
        assert np.abs(heard - tone).max() < 1e-3


STORED = Path(__file__).parent.parent / "release/1c30777/stored"


def request_bodies(port):
    """By media type. The example must be one that the server takes."""
    predict = json.loads(get(port, "/openapi.json")[1])["paths"]["/predict"]["post"]
    bodies = predict["requestBody"]["content"]
    line = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    line.request("POST", "/predict", json.dumps(bodies["application/json"]["example"]))
    answer = json.loads(line.getresponse().read())
    line.close()
    promised = predict["responses"]["200"]["content"]["application/json"]["schema"]["properties"]
    assert answer["classes"] == promised["classes"]["const"] and "warnings" not in answer
    return bodies


def test_a_served_table_is_tried_in_a_form_and_by_its_curl_line(page):
    with serving("serve", STORED / "table") as port:
        bodies = request_bodies(port)
        assert [*bodies] == ["application/json"] and "base64" not in json.dumps(bodies)
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("#takes")).to_contain_text("clay")
        words = shlex.split(page.locator("#curl pre").text_content())
        assert words[:3] == ["curl", f"http://127.0.0.1:{port}/predict", "-d"]
        request = json.loads(words[3])
        request["input"][0]["height"] = 9.5
        expected = page.request.post(words[1], data=request).json()
        page.get_by_label("height").fill("9.5")
        page.get_by_role("button", name="Predict").click()
        expect(page.locator("#answer .result")).to_have_text(expected["result"][0])
        expect(page.locator("#answer")).to_contain_text(f"{max(expected['probabilities'][0]):.1%}")
        page.get_by_label("sown").fill(HOSTILE)
        page.get_by_role("button", name="Predict").click()
        expect(page.locator("#answer .warning")).to_contain_text("<img src=x")


@pytest.mark.slow
def test_a_served_model_of_photos_is_tried_with_a_file_behind_a_token(browser):
    model, photo = STORED / "photos.safetensors", next((STORED / "photos").glob("*/*"))
    page = browser.new_page(http_credentials={"username": "any", "password": TOKEN})
    with serving("serve", model, MOKOSH_TOKEN=TOKEN) as port:
        url = f"http://127.0.0.1:{port}"
        assert get(port, "/")[0] == 401
        page.goto(url)
        expect(page.locator("#curl")).to_contain_text('--data-binary @photo.jpg -H "Authorization')
        assert (
            TOKEN not in page.content()
            and "image/*" in page.request.get(f"{url}/openapi.json").text()
        )
        expected = page.request.post(f"{url}/predict", data=photo.read_bytes()).json()
        page.get_by_label("Image files").set_input_files([photo, photo])
        expect(page.locator("#answer .result")).to_have_text([str(expected["result"][0])] * 2)
    page.close()


@pytest.mark.slow
def test_a_model_of_arrays_with_channels_first_has_an_example_that_it_takes(page, capsys):
    x = np.random.default_rng(0).random((40, 3, 8, 8), "f4")
    np.savez("a.npz", x=x, y=np.arange(40) % 2)
    assert in_process(capsys, "train", "a.npz", "--epochs", 1, "--out", "run")[0] == 0
    with serving("serve", "run") as port:
        assert [*request_bodies(port)] == ["application/json"]
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("#takes")).to_contain_text("3 x 8 x 8")
        page.get_by_role("button", name="Predict").click()
        expect(page.locator("#answer tr")).to_have_count(2)


@pytest.mark.slow
def test_the_worst_mistakes_name_their_rows(page, capsys):
    rows = [f"{1235568 + at * at},{'ab'[at * 7 % 3 % 2]}" for at in range(80)]
    Path("t.csv").write_text("\n".join(["amount,kind", *rows]))
    assert in_process(capsys, "train", "t.csv", "--epochs", 1, "--out", "run")[0] == 0
    assert in_process(capsys, "report", "run")[0] == 0
    page.goto(Path("run/report.html").absolute().as_uri())
    worst = page.locator("#mistakes figure").first
    row = int(worst.locator(".origin").text_content().removeprefix("t.csv, data row "))
    assert rows[row - 1].split(",") == [worst.locator(x).last.text_content() for x in ("td", "b")]


def test_a_report_stands_alone(page, runs, capsys):
    status, out, _ = in_process(capsys, "report", runs / HOSTILE, "r.html", "--plots", "plots")
    assert status == 0 and {"r.html", "plots/loss.png", "plots/confusion.png"} <= {*out.split()}
    assert Image.open("plots/mistakes.png").width > 400
    page.goto(Path("r.html").absolute().as_uri())
    expect(page.locator("#mistakes")).to_contain_text(HOSTILE)
    assert page.locator("script, a").count() == 0 and page.locator("#charts svg").count() >= 2


@pytest.mark.slow
def test_a_report_in_markdown_and_bad_requests_for_one(runs, capsys):
    assert in_process(capsys, "report", runs / HOSTILE, "r.md")[0] == 0
    text = Path("r.md").read_text()
    prose = "\n".join(x for x in text.splitlines() if not x.startswith("    "))
    assert r"\<img" in prose and not re.search(r"(?<!\\)[<$*]", prose)
    assert "[plot0]: data:image/png;base64,iVBOR" in text and "## Epochs" in text
    assert in_process(capsys, "report", runs / "search", "s.md")[0] == 0
    assert "trials/0003" in Path("s.md").read_text()
    old = Path(__file__).parent.parent / "units/run-v2"
    assert in_process(capsys, "report", old, "old.html")[0] == 0
    for words, message in (
        ([".", "r.html"], "holds no run"),
        ([old, "r.pdf"], "must end in"),
        ([old, "r.md", "--matplotlib-backend", "nothing"], "cannot use the backend"),
    ):
        status, _, error = in_process(capsys, "report", *words)
        assert status == 2 and message in error


def test_a_summary_of_data_in_markdown(capsys):
    Path("t.csv").write_text("size,kind\n" + "1,a|b\n2,<c>\n3,<c>\n" * 3)
    status, out, _ = in_process(capsys, "explore", "t.csv", "--markdown")
    assert status == 0 and "| train | 9 |" in out
    assert r"| a\|b | 3 |" in out and r"| \<c\> | 6 |" in out


@pytest.mark.parametrize("command", [["dashboard", "."], ["explore", "x"], ["serve-data", "."]])
def test_off_loopback_no_server_starts_without_a_token(command, capsys, monkeypatch):
    monkeypatch.delenv("MOKOSH_TOKEN", raising=False)
    status, _, error = in_process(capsys, *command, "--host", "0.0.0.0")
    assert status == 2 and "needs a token" in error


@pytest.mark.slow
@pytest.mark.parametrize(("lines", "status"), [("open('go', 'w'); run.result()", 0), ("", 130)])
def test_interactive(lines, status):
    # One string, as the run's own lines may come between the parts of a print.
    look = """print(f"shape {workflow.layers[0].parameters['weights'].mem.shape} {run.done}")"""
    words = [
        "run",
        SCRIPT,
        "holds=true" if lines else "epochs=1000000",
        "--out",
        "run",
        "--interactive",
    ]
    done = mokosh(*words, input=f"{look}\n{lines}\n")
    assert done.returncode == status and "shape (432, 3) False" in done.stdout
    assert Path("run/result.json").exists() == (not status) and any(Path("run/snapshots").iterdir())
