import hashlib
import http.server
import json
import shlex
import threading

import pytest
from support import ROOT, in_process

from mokosh.engine import InputError
from mokosh.launcher.cluster.nodes import expand, yarn_nodes
from mokosh.launcher.cluster.slave_processes import transformed
from mokosh.launcher.run_spec import RunSpec

RUN = ["run", ROOT / "examples/kmeans.py", "count=100"]


def test_slurms_lists_are_written_out():
    assert expand("gpu[08-10,3],r[1-2]n[5-6],me@login:22", "") == [
        *("gpu08", "gpu09", "gpu10", "gpu3", "r1n5", "r1n6", "r2n5", "r2n6", "me@login:22")
    ]


@pytest.mark.parametrize(
    "text", ["-oProxyCommand=x", "a,,b", "a b", "a[3-1]", "a[1", "a;b", "n[0-999999999]"]
)
def test_what_is_no_node_is_refused(text):
    with pytest.raises(InputError, match="--nodes"):
        expand(text, "--nodes")


def test_a_transform_keeps_each_argument_whole():
    command = ["python", "my net's.py", "$HOME; %s"]
    assert transformed("bsub -J 'a b' %s", command) == ["bsub", "-J", "a b", *command]
    for template in ("bash -c '%s'", "sbatch --wrap=%s"):
        assert shlex.split(transformed(template, command)[-1].removeprefix("--wrap=")) == command


def test_yarns_running_nodes_are_listed():
    states = {"a": "RUNNING", "b": "LOST", "c": "RUNNING"}
    answers = [{"nodes": {"node": [{"nodeHostName": k, "state": x} for k, x in states.items()]}}]
    answers += [{"nodes": None}, {"apps": []}]

    class Manager(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/ws/v1/cluster/nodes?states=RUNNING" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(answers.pop(0)).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Manager) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        assert yarn_nodes(url) == ["a", "c"]
        for message in ("must give from 1", "does not answer as a YARN"):
            with pytest.raises(InputError, match=message):
                yarn_nodes(url)
        server.shutdown()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--workers", "0"], "--workers must be"),
        (["--workers", "1"], "no Trainer and no JobUnit"),
        (["--workers", "1", "--slave-launch-transform", "srun"], "needs %s"),
        (["--workers", "1", "--slave-death-probability", "1"], r"in [0, 1)"),
        (["--workers", "1", "--shards", "2"], "is for --deterministic"),
        (["--listen-address", "8786"], "takes HOST:PORT"),
        (["--listen-address", "0.0.0.0:8786"], "This machine has 127.0.0.1"),
        (["--nodes", "a"], "need --listen-address"),
        (["--slurm-nodes"], "needs SLURM_JOB_NODELIST"),
        (["--yarn-nodes", "file:///x"], "such as http://"),
        (["--deterministic"], "is for a master"),
        (["--master-address", ":1", "--workers", "1"], "no slaves of its own"),
        (["--master-address", ":1", "--credentials", "absent"], "cannot read the credentials"),
        (["--optimize", "3"], "nothing to search"),
        (["--ensemble", "2"], "builds a Trainer"),
    ],
)
def test_bad_options_exit_with_2(args, message, capsys, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    status, _, error = in_process(capsys, *RUN, *args)
    assert status == 2 and message in error


def test_the_digest_that_slaves_compare_covers_all_five_parts():
    spec = RunSpec("none", dict, {}, None, [])
    parts = [ROOT / name for name in ("engine", "kernels", "loaders", "units", "launcher")]
    code = b"".join(file.read_bytes() for part in parts for file in sorted(part.rglob("*.py")))
    assert len(code) > 500_000
    assert spec.code_facts() == {"Mokosh's code": hashlib.sha256(code).hexdigest()[:12]}
