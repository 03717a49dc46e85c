"""Masters and slaves as real processes, on loopback and in a network namespace."""

import getpass
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import ROOT, until
from trainers import timeless

from mokosh.engine.workflow.jobs import Executor, use_executor
from mokosh.launcher.cluster.credentials import make_credentials
from mokosh.units.training.sharing import Sharing

SCRIPT = Path(__file__).with_name("cluster_script.py")
FIXED = ["--deterministic", "--sync-steps", "4"]
INSIDE, OUTSIDE = "10.213.7.2", "10.213.7.1"


class Running:
    def __init__(self, name, command, env):
        self.log = Path(f"{name}.log")
        with self.log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=env)

    def says(self, pattern):
        def found():
            ended, match = self.process.poll() is not None, re.search(pattern, self.log.read_text())
            assert match or not ended, self.log.read_text()
            return match

        return until(found)

    def join_words(self):
        return shlex.split(self.says(r"to join: mokosh (.*)\n")[1])

    def ends(self, status=0):
        assert self.process.wait(120) == status, self.log.read_text()
        return self.log.read_text()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts commands. At the end, no process of theirs may be left."""
    shutil.copy(SCRIPT, "net.py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/guard"), prepend=os.pathsep)
    monkeypatch.setenv("CLUSTER_TEST", str(tmp_path))
    started = []

    def start(*args, before=(), program=(sys.executable, "-m", "mokosh.launcher"), **env):
        command = [*before, *program, *map(str, args)]
        started.append(Running(f"process{len(started)}", command, {**os.environ, **env}))
        return started[-1]

    def ours():
        everyone = psutil.process_iter(["environ", "status"])
        marked = (
            x for x in everyone if (x.info["environ"] or {}).get("CLUSTER_TEST") == str(tmp_path)
        )
        return [x for x in marked if x.info["status"] != "zombie" and x.pid != os.getpid()]

    yield start
    try:
        until(lambda: not ours(), 10)
    finally:
        for process in ours():
            process.kill()
        for running in started:
            running.process.wait()


def in_this_process(outer_lr=None, **settings):
    """The deterministic run, with its jobs done here."""
    trainer = runpy.run_path(str(SCRIPT))["build"](**settings)
    use_executor(trainer, Executor(Sharing(deterministic=True, sync_steps=4, outer_lr=outer_lr)))
    return timeless(trainer.run(save=False, threads=1))


@pytest.fixture(scope="module")
def alone():
    return in_this_process()


def result(folder="run"):
    results = timeless(json.loads(Path(folder, "result.json").read_text()))
    for epoch in results.get("epochs", ()):
        counts = [(x["samples"], x["seen"], x["distinct"]) for x in epoch.values()]
        assert counts == [(403,) * 3, (67,) * 3]
    return results, results.pop("cluster", None)


@pytest.fixture
def other_host():
    """A network namespace, and a function that cuts its link."""
    name = f"mokosh{os.getpid()}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
        pytest.skip("needs root, and iproute2")

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    try:
        ip(f"link add {name}a type veth peer name {name}b netns {name}")
        for there, end, address in (("", "a", OUTSIDE), (f"-n {name}", "b", INSIDE)):
            ip(f"{there} addr add {address}/30 dev {name}{end}")
            ip(f"{there} link set {name}{end} up")
        ip(f"-n {name} link set lo up")
        yield ["ip", "netns", "exec", name], lambda: ip(f"-n {name} link set {name}b down")
    finally:
        subprocess.run(["ip", "link", "del", f"{name}a"])
        ip(f"netns del {name}")


@pytest.mark.slow
def test_a_kill_a_freeze_a_cut_link_and_a_late_joiner_change_no_bit(other_host, start, alone):
    options = ["--listen-address", f"{OUTSIDE}:0", "--wait-for", 3, "--job-timeout", 2]
    master = start("run", "net.py", "--out", "run", *FIXED, *options)
    words, (inside, cut_link) = master.join_words(), other_host
    killed, frozen = start(*words, HOLD="killed"), start(*words, HOLD="frozen")
    cut = start(*words, HOLD="cut", before=inside, DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP="11s")
    for slave, name in ((cut, "cut"), (killed, "killed"), (frozen, "frozen")):
        slave.says("serving")
        until(Path(name).exists)
    killed.process.kill()
    frozen.process.send_signal(signal.SIGSTOP)
    cut_link()
    for name in ("frozen", "cut"):
        os.remove(name)
    master.says(r"(?s)is late.*waiting for slaves")
    late = start(*words, HOLD="late")
    master.says(r"(?s)(has joined.*){4}")
    frozen.process.send_signal(signal.SIGCONT)  # its answer comes, for a job that is being redone
    until(lambda: os.path.exists("late") or master.process.poll() is not None)
    for name in ("frozen", "late"):
        Path(name).unlink(missing_ok=True)
    while master.process.poll() is None:  # a redone job meets the hold again
        Path("frozen").unlink(missing_ok=True)
        Path("late").unlink(missing_ok=True)
        time.sleep(0.05)
    assert "is gone" in master.ends()
    results, cluster = result()
    assert results == alone and cluster["joined"] == 4 and cluster["redone"] >= 3
    for slave in (frozen, late, cut):
        slave.ends()


def master_for(start, slaves, *options):
    listening = ["--listen-address", "127.0.0.1:0", "--wait-for", slaves]
    return start("run", "net.py", *options, "--out", "run", *FIXED, *listening)


def requests(name, kind):
    found = map(json.loads, Path(name).read_text().splitlines())
    return [request for request in found if request["do"] == kind]


@pytest.mark.slow
def test_the_master_sends_the_weights_once_and_a_late_joiner_has_them_from_its_peers(start, alone):
    master = master_for(start, 2)
    words = master.join_words()
    start(*words, REQUESTS="first", HOLD="held")
    start(*words, REQUESTS="second")
    until(Path("held").exists)
    start(*words, REQUESTS="late")
    master.says(r"(?s)(has joined.*){3}")
    while master.process.poll() is None:
        Path("held").unlink(missing_ok=True)
        time.sleep(0.05)
    assert "warning" not in master.ends()
    assert result()[0] == alone
    assert [len(requests(name, "write")) for name in ("first", "second", "late")] == [1, 1, 0]
    assert len(requests("first", "merge")) == 16  # four rounds in each epoch
    last = [requests(name, "merge")[-1]["shard"][0] for name in ("first", "second", "late")]
    assert sorted(shard[1:] for shard in last) == [
        ["trained <f4 90", start, start + 30] for start in (0, 30, 60)
    ]


@pytest.mark.slow
def test_a_death_in_each_phase_of_a_merge_loses_no_shard(start, alone):
    master = master_for(start, 5)
    words = master.join_words()
    doomed = [start(*words, DIE=when) for when in ("write:1", "merge:2", "gather:7", "read:30")]
    start(*words)
    assert "master's copy" not in master.ends()
    results, cluster = result()
    assert results == alone and cluster["lost"] == 4
    for slave in doomed:
        slave.ends(1)


@pytest.mark.slow
def test_rounds_are_redone_when_all_who_have_the_weights_die(start, alone):
    master = master_for(start, 2)
    words = master.join_words()
    for slave in [start(*words, DIE="merge:7") for _ in range(2)]:
        slave.ends(1)
    start(*words)
    assert "2 rounds are redone from the master's copy" in master.ends()
    assert result()[0] == alone


@pytest.mark.slow
def test_slaves_that_cannot_reach_one_another_merge_through_the_master(start, alone):
    log = start("run", "net.py", "--out", "run", *FIXED, "--workers", 2, NO_PEERS="1").ends()
    assert log.count("cannot reach one another") == 1 and result()[0] == alone


@pytest.mark.slow
def test_weights_that_a_monitor_changes_reach_the_slaves(start):
    options = ["--out", "run", *FIXED, "--workers", 2, "--outer-lr", 1.2]
    start("run", "net.py", "shrink=True", *options).ends()
    assert result()[0] == in_this_process(1.2, shrink=True) != in_this_process(1.2)


@pytest.mark.slow
def test_slaves_exit_with_a_killed_master_and_resume_goes_on(start, alone):
    command = ["run", "net.py", "--out", "run", "--resume", "--snapshot-seconds", 0, *FIXED]
    master = start(*command, "--workers", 2, HOLD="held")
    slave = psutil.Process(int(until(lambda: Path("held").exists() and Path("held").read_text())))
    secret = Path("run/credentials.pem")
    assert secret.stat().st_mode & 0o777 == 0o600
    assert (
        secret.read_text().splitlines()[-3]
        not in " ".join(slave.cmdline()) + master.log.read_text()
    )
    for process in (slave, psutil.Process(master.process.pid)):
        (port,) = [x.laddr.port for x in process.net_connections() if x.status == "LISTEN"]
        with socket.create_connection(
            ("127.0.0.1", port)
        ) as line:  # it is TLS, and wants a certificate
            context = ssl.create_default_context(cafile=secret)
            context.check_hostname = False
            with pytest.raises(OSError), context.wrap_socket(line) as secure:
                assert not secure.recv(1)
                raise ConnectionResetError
    master.process.kill()
    until(lambda: not slave.is_running() or slave.status() == "zombie")
    wrapper = "sh -c 'echo \"it ran\" >> wrapped; exec %s'"
    again = start(*command, "--workers", 1, "--slave-launch-transform", wrapper)
    assert "resumed from" in again.ends() and Path("wrapped").read_text() == "it ran\n"
    assert result()[0] == alone


@pytest.mark.slow
def test_strangers_and_slaves_that_differ_are_refused_and_two_backends_work_together(start, opencl):
    opencl()
    master = start(
        "run", "net.py", "--out", "run", "--listen-address", "127.0.0.1:0", "--wait-for", 2
    )
    words = master.join_words()
    make_credentials(Path("other.pem"))
    Path("edited.py").write_text(SCRIPT.read_text().replace("0.1", "0.2"))
    np.save("shift.npy", np.ones(6))
    refused = {
        "needs --credentials": words[:-2],
        "credentials are not its own": [*words[:-1], "other.pem"],
        "are not its own": [*words[:-2], "--insecure"],
        r"the script: \w+ on the master": [words[0], "edited.py", *words[2:]],
        "the data's checksum": [*words, "shift=shift.npy"],
        "the setting lr: 0.01 on the master, 0.5 on the slave": [*words, "lr=0.5"],
    }
    for message, slave in {key: start(*args) for key, args in refused.items()}.items():
        assert re.search(message, text := slave.ends(2)) and "Traceback" not in text
    slaves = [start(*words, "--backend", backend) for backend in ("numpy", "opencl")]
    log = master.ends()
    assert log.count("is refused") == 3 and re.search("joined: .*OpenCL", log)
    results, cluster = result()
    assert results["test"]["accuracy"] > 0.85 and cluster["joined"] == 2
    for slave in slaves:
        slave.ends()


@pytest.mark.slow
def test_a_slaves_exception_reaches_the_master_with_its_traceback(start):
    log = start("run", "net.py", "--workers", 1, HOLD="raise").ends(1)
    assert re.search(r"(?s)error: slave .* failed:\nTraceback.*net.py.*a slave's own mistake", log)


@pytest.mark.slow
def test_jobs_of_ones_own_survive_injected_deaths(start):
    script, size = ROOT / "examples/mandelbrot.py", ["side=240", "depth=500", "rows_a_job=20"]
    deaths = ["--slave-death-probability", 0.25, "--respawn", "--workers", 2]
    hasty = start("run", script, *size, "--out", "hasty", "--workers", 1, "--job-timeout", 0.001)
    start("run", script, *size, "--out", "run", *deaths).ends()
    results, cluster = result()
    alone = runpy.run_path(str(script))["build"](240, 500).run(save=False)
    assert results["area"] == alone["area"] == pytest.approx(1.51, abs=0.02)
    assert cluster["redone"] == cluster["lost"]
    assert "is late" in hasty.ends() and result("hasty")[0]["area"] == alone["area"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_nodes_start_over_ssh_only_with_a_known_host_key(start, alone):
    if not (sshd := shutil.which("sshd", path="/usr/sbin")):
        pytest.skip("needs Debian's openssh-server")
    here, port = Path.cwd(), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    env = " ".join(
        f"{key}={os.environ[key]}"
        for key in ("PYTHONPATH", "CLUSTER_TEST", "MOKOSH_CACHE", "MOKOSH_BACKEND")
    )
    lines = [
        f"ListenAddress 127.0.0.1:{port}",
        f"HostKey {here}/host",
        "StrictModes no",
        "UsePAM no",
    ]
    lines += [f"AuthorizedKeysFile {here}/user.pub", "PidFile none", "PasswordAuthentication no"]
    Path("sshd").write_text("\n".join([*lines, f"SetEnv {env}", ""]))
    Path("ssh").write_text(
        f"IdentityFile {here}/user\nUserKnownHostsFile {here}/known\nStrictHostKeyChecking no\n"
    )
    server = start("-D", "-e", "-f", here / "sshd", program=[sshd])
    try:
        server.says("listening")
        os.rename("net.py", "my net's.py")
        node = f"{getpass.getuser()}@127.0.0.1:{port}"
        command = [
            "run",
            "my net's.py",
            *FIXED,
            "--listen-address",
            "127.0.0.1:0",
            "--ssh-config",
            "ssh",
        ]
        assert "Host key verification failed" in start(*command, "--nodes", node).ends(1)
        Path("known").write_text(f"[127.0.0.1]:{port} {Path('host.pub').read_text()}")
        start(
            *command,
            "--nodes",
            f"{node},{node}",
            "--slave-launch-transform",
            "nice %s",
            "--out",
            "run",
        ).ends()
    finally:
        server.process.terminate()
    results, cluster = result()
    assert results == alone and cluster["joined"] == 2


OWN_CLUSTER = """
import time, distributed
with distributed.LocalCluster(
    n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", host="127.0.0.1",
    dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False},
) as cluster:
    print("at", cluster.scheduler_address, flush=True)
    time.sleep(300)
"""


@pytest.mark.slow
def test_a_users_own_dask_cluster_gets_the_script_and_stays_up(start, alone):
    cluster = start("-c", f"import os; os.chdir('/')\n{OWN_CLUSTER}", program=[sys.executable])
    try:
        address = cluster.says(r"at (tcp://\S+)\n")[1]
        start("run", "net.py", *FIXED, "--scheduler", address, "--out", "run").ends()
        start(
            "run", "net.py", "epochs=2", "--optimize", 3, "--scheduler", address, "--out", "search"
        ).ends()
        assert cluster.process.poll() is None
    finally:
        cluster.process.kill()
    assert result()[0] == alone
    assert [x["state"] for x in result("search")[0]["trials"]] == ["finished"] * 3


@pytest.mark.slow
def test_an_ensemble_is_trained_on_slaves(start):
    start("run", "net.py", "--ensemble", 3, "--workers", 2, "--out", "run").ends()
    expected = runpy.run_path(str(SCRIPT))["build"]().run(save=False, seed=2, threads=1)
    members = result()[0]["members"]
    assert len({x["weights_sha256"] for x in members}) == 3
    assert members[2]["test"]["loss"] == pytest.approx(expected["test"]["loss"], 1e-3)
