import base64
import http.client
import io
import json
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from support import assert_close, in_process, serving

from mokosh.units import Model

MODELS = Path(__file__).parent.parent / "units"
TABLE, PICTURES, TWO_INPUTS = (MODELS / f"model-{x}.safetensors" for x in ("v2-table", "v1", "v3"))
X = np.random.default_rng(0).integers(0, 40, (3, 6, 6, 2))
TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def port():
    with serving("serve", PICTURES, "--max-queue", "20") as port:
        yield port


def ask(port, body=None, path="/predict", **headers):
    line = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    names = {key.replace("_", "-"): value for key, value in headers.items()}
    line.request("GET" if body is None else "POST", path, data, names)
    response = line.getresponse()
    answer = json.loads(response.read())
    line.close()
    return response.status, answer


def encoded(array, **changes):
    text = base64.b64encode(array.tobytes()).decode()
    return {
        "input": text,
        "codec": "base64",
        "shape": array.shape,
        "type": array.dtype.name,
    } | changes


def test_lists_and_base64_give_what_predict_does(port):
    model = Model.load(PICTURES)
    for body in (
        {"input": X.tolist()},
        {"input": X.reshape(3, -1).tolist()},
        encoded(X.astype("f2")),
    ):
        status, answer = ask(port, body)
        assert (status, answer["result"], answer["classes"]) == (
            200,
            model.predict(X).tolist(),
            [*"abc"],
        )
        assert_close(answer["probabilities"], model.probabilities(X), 1e-6)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "neither JSON nor an image"),
        (b'{"input":' + b"[" * 100_000, 400, "neither JSON nor an image"),
        ({"inputs": []}, 400, 'must be {"input"'),
        ({"input": [], "codek": 1}, 400, 'Did you mean "codec"'),
        ({"input": []}, 422, "no samples"),
        ({"input": [[1, 2]]}, 422, "shape (6, 6, 2)"),
        ({"input": [[0] * 72, [0]]}, 422, "shape (6, 6, 2)"),
        ({"input": [[0] * 72, [0] * 71 + [None]]}, 422, "sample 1 holds nan"),
        ({"input": [[1e300] * 72]}, 422, "no finite float32"),
        ({"input": [{"a": 1}]}, 422, "has no columns"),
        ({"input": [[0]] * 4097}, 413, "up to 4096 samples"),
        (encoded(X, shape=[2**62, 4]), 400, "do not make"),
        (encoded(X, type="object"), 400, '"type" must be'),
        (encoded(X, input="?"), 400, "must be base64"),
        (b"\x89PNG", 422, "is an image, and the model takes"),
        (b" " * (16 * 2**20 + 1), 413, "up to 16 MiB"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_gets_a_4xx_that_names_the_cause(body, status, message, port):
    found, answer = ask(port, body)
    assert found == status and message in answer["error"]


def test_a_foreign_host_or_origin_is_refused(port):
    assert (
        ask(port, path="/health", Host=f"localhost:{port}", Origin=f"http://localhost:{port}")[0]
        == 200
    )
    assert ask(port, path="/health", Host="localhost.example.invalid")[0] == 403
    assert ask(port, {"input": X.tolist()}, Origin="http://example.invalid")[0] == 403
    assert (ask(port, path="/absent")[0], ask(port)[0]) == (404, 405)


def test_concurrent_requests_share_batches_keep_their_own_answers_and_overload_gets_503(port):
    images = np.random.default_rng(1).integers(0, 40, (60, 1, 6, 6, 2))
    expected, before = (
        Model.load(PICTURES).probabilities(images[:, 0]),
        ask(port, path="/health")[1],
    )
    lines = [http.client.HTTPConnection("127.0.0.1", port, timeout=60) for _ in range(60)]
    for line in lines:
        line.connect()
    assert ask(port, path="/health")[0] == 200  # by now it has accepted them all
    (server,) = [x for x in psutil.Process().children() if str(PICTURES) in x.cmdline()]
    server.suspend()  # so that all arrive at once, however the two processes are scheduled
    try:
        for line, x in zip(lines, images, strict=True):
            line.request("POST", "/predict", json.dumps({"input": x.tolist()}).encode())
    finally:
        server.resume()
    responses = [line.getresponse() for line in lines]
    for response, chances in zip(responses, expected, strict=True):
        if response.status == 200:
            assert_close(json.loads(response.read())["probabilities"], [chances], 1e-5)
    assert {x.status for x in responses} == {200, 503}
    after = ask(port, path="/health")[1]
    assert after["batches"] - before["batches"] < (after["requests"] - before["requests"]) / 2
    for line in lines:
        line.close()


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_long_answer_reaches_a_client_that_closes_after_it(version, port):
    x = np.tile(X, (1365, 1, 1, 1))
    body = json.dumps(encoded(x.astype("u1"))).encode()
    head = f"POST /predict HTTP/{version}\r\nHost: localhost\r\nConnection: close\r\n"
    with socket.create_connection(("127.0.0.1", port), 60) as line:
        line.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        response = http.client.HTTPResponse(line)
        response.begin()
        assert response.length is None and response.will_close
        answer = json.loads(response.read())
    assert answer["result"] == Model.load(PICTURES).predict(x).tolist()


def test_a_body_of_no_stated_length_is_limited_too(port):
    status, answer = ask(port, iter([b" " * 2**20] * 17))
    assert status == 413 and "up to 16 MiB" in answer["error"]


def test_pipelined_requests_are_all_answered(port):
    body = json.dumps({"input": X[:1].tolist()}).encode()
    one = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
        len(body),
        body,
    )
    with socket.create_connection(("127.0.0.1", port), 60) as line, line.makefile("rb") as answers:
        threading.Thread(target=line.sendall, args=[one * 1500]).start()
        statuses = (text for text in answers if b"HTTP/1.1" in text)
        assert all(b"HTTP/1.1 200" in next(statuses) for _ in range(1500))


def schemathesis(port, *options):
    program = shutil.which("schemathesis", path=Path(sys.executable).parent)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [
        program,
        "run",
        f"http://127.0.0.1:{port}/openapi.json",
        "--checks",
        checks,
        *options,
    ]
    done = subprocess.run(
        [*command, "--seed", "0", "--max-examples", "40"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_table_takes_rows_by_name_behind_a_token_and_schemathesis_finds_no_5xx():
    Path("new.csv").write_text("soil,sown,height\nclay,01/02/2026,\nchalk,2026-03-04,7\n")
    model = Model.load(TABLE)
    ((outputs, _),) = model.outputs_for_file("new.csv")
    rows = [
        {"height": None, "Soil": "clay", "sown": "01/02/2026", "more": 1},
        {"soil": "chalk", "sown": "2026-03-04", "height": 7},
    ]
    key = {"Authorization": f"Bearer {TOKEN}"}
    warnings = [
        '"soil" has values that training never saw, which count for nothing, in 1 of 2 rows: '
        'such as "chalk"'
    ]
    with serving("serve", TABLE, warnings=warnings, fuzzed=True, MOKOSH_TOKEN=TOKEN) as port:
        assert (
            ask(port, {"input": rows})[0]
            == ask(port, path="/health", Authorization="Bearer x")[0]
            == 401
        )
        assert_close(
            ask(port, {"input": rows}, **key)[1]["probabilities"], model.interpret(outputs)[1], 1e-6
        )
        for row, message in [
            ({"soil": "clay"}, "sample 1 lacks the column"),
            ({"soil": "clay"}, "Give null for a gap. The columns are: "),
            (rows[1] | {"height": "tall"}, 'sample 1: column "height"'),
        ]:
            assert message in ask(port, {"input": [rows[0], row]}, **key)[1]["error"]
        form = b"--a\r\n\r\nheight,soil\n1,clay\r\n--a--"
        refusal = ask(port, form, **key, **{"Content-Type": "multipart/form-data; boundary=a"})
        assert refusal[0] == 422 and "use mokosh predict" in refusal[1]["error"]
        schemathesis(port, "--header", f"Authorization: Bearer {TOKEN}")


def test_several_inputs_go_by_key():
    samples = [{"x": x.tolist(), "words": [at, 4]} for at, x in enumerate(X)]
    expected = Model.load(TWO_INPUTS).probabilities(
        {"x": X, "words": [x["words"] for x in samples]}
    )
    with serving("serve", TWO_INPUTS) as port:
        assert_close(ask(port, {"input": samples})[1]["probabilities"], expected, 1e-6)
        assert "from 0 to 4" in ask(port, {"input": [samples[0] | {"words": [5, 0]}]})[1]["error"]


@pytest.mark.slow
def test_an_ensemble_takes_image_files_bare_or_in_a_form(capsys):
    files = {}
    for at in range(12):
        colour = (200, at, 0) if at % 2 else (0, at, 200)
        Image.new("RGB", (20 + at, 16), colour).save(file := io.BytesIO(), "PNG")
        files[Path("data", ("blue", "red")[at % 2], f"{at}.png")] = file.getvalue()
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert in_process(capsys, "train", "data", "--size", 8, "--ensemble", 2, "--out", "run")[0] == 0
    blue, red = list(files.values())[:2]
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
    form = b"".join(head + data + b"\r\n" for data in (red, blue)) + b"--b--\r\n"
    with serving("serve", "run") as port:
        assert ask(port, red)[1]["result"] == ["red"]
        assert ask(port, form, Content_Type="multipart/form-data; boundary=b")[1]["result"] == [
            "red",
            "blue",
        ]
        assert ask(port, red[:40])[0] == 422


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--token-file", "short"], "16 to 1024"),
        (["--port", "-1"], "a port must"),
    ],
)
def test_bad_options_exit_with_2(options, message, capsys, monkeypatch):
    monkeypatch.delenv("MOKOSH_TOKEN", raising=False)
    Path("short").write_text("abc")
    status, _, error = in_process(capsys, "serve", "absent", *options)
    assert status == 2 and message in error


@pytest.mark.parametrize("name", ["v1", "v2-image", "v2-table", "v3"])
def test_the_example_in_a_models_description_is_a_request_that_it_takes(name):
    from mokosh.launcher.serving.bodies import parse_body
    from mokosh.launcher.serving.openapi import describe
    from mokosh.launcher.serving.request_samples import RequestSamples

    model = Model.load(MODELS / f"model-{name}.safetensors")
    predict = describe(model, has_token=False)["paths"]["/predict"]["post"]
    example = predict["requestBody"]["content"]["application/json"]["example"]
    samples = RequestSamples([model], parse_body(json.dumps(example).encode(), b""))
    assert samples.part(0, 1)[0]["x"].shape == (1, *model.input_shape) and not samples.warnings
