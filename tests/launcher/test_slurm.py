"""Under a real SLURM with two nodes on this machine, in namespaces that have only loopback."""

import getpass
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import in_process, until
from trainers import timeless

from mokosh.engine.workflow.jobs import Executor, use_executor
from mokosh.launcher.cluster.slave_processes import transformed
from mokosh.units.training.sharing import Sharing

SCRIPT = Path(__file__).with_name("cluster_script.py")
RUN = [sys.executable, "-m", "mokosh.launcher", "run", "net.py", "--out", "run", "--resume"]
RUN += ["--deterministic", "--sync-steps", "4", "--workers", "2", "--wait-for", "2"]
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
MessageTimeout=60
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=4 RealMemory=8000
NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=4 RealMemory=8000
PartitionName=all Nodes=a,b Default=YES
"""
# SLURM resolves no name unless some address is not 127.0.0.1.
DAEMONS = """
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mungekey --keyfile munge.key
munged --force --key-file $PWD/munge.key --socket $PWD/munge.socket --pid-file $PWD/munge.pid \
  --seed-file $PWD/munge.seed --log-file $PWD/munge.log
slurmctld -D &
mkdir a b
slurmd -D -N a &
slurmd -D -N b &
touch started
wait -n
"""


class Slurm:
    def __init__(self, home, pid):
        self.env = {"SLURM_CONF": f"{home}/slurm.conf"}
        as_user = ["--user", "--preserve-credentials"] if os.getuid() else []
        self.enter = ["nsenter", "--target", str(pid), *as_user, "--net", "--uts"]

    def __call__(self, *words, **env):
        env = {k: x for k, x in os.environ.items() if not k.startswith("SLURM")} | self.env | env
        words = [*self.enter, *map(str, words)]
        return subprocess.run(words, env=env, capture_output=True, text=True, timeout=300)

    def submit(self, options, command, **env):
        words = ["sbatch", "--parsable", "--output=log", *options, "--wrap"]
        done = self(*words, f"exec {shlex.join(command)}", **env)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def wait(self):
        until(lambda: not self("squeue", "--noheader").stdout, 300)
        return Path("log").read_text()


@pytest.fixture(scope="module")
def daemons():
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if not all(shutil.which(x, path=path) for x in ("slurmctld", "slurmd", "munged", "ip")):
        pytest.skip("needs Debian's slurmctld, slurmd, munge and iproute2")
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.getuid():
        unshare += ["--map-current-user", "--keep-caps"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs root, or user namespaces")
    # Not under tmp_path, as a socket's path must be short.
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("w") as log:
        Path(home, "slurm.conf").write_text(CONFIG.format(user=getpass.getuser(), home=home))
        env = {"PATH": path, "SLURM_CONF": f"{home}/slurm.conf"}
        command = [*unshare, "bash", "-c", DAEMONS]
        with subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log) as outer:
            try:
                slurm = Slurm(home, outer.pid)

                def is_up():
                    assert outer.poll() is None, Path(home, "log").read_text()
                    started = Path(home, "started").exists()
                    return started and slurm("sinfo", "-ho", "%D %t").stdout == "2 idle\n"

                until(is_up)
                yield slurm
            finally:
                for first in psutil.Process(outer.pid).children() if outer.poll() is None else ():
                    first.kill()  # and with it, all in its namespace


@pytest.fixture
def slurm(daemons):
    shutil.copy(SCRIPT, "net.py")
    yield daemons
    daemons("scancel", "--me")


@pytest.fixture(scope="module")
def alone():
    trainer = runpy.run_path(str(SCRIPT))["build"]()
    use_executor(trainer, Executor(Sharing(deterministic=True, sync_steps=4)))
    return timeless(trainer.run(save=False, threads=1))


def result():
    results = timeless(json.loads(Path("run/result.json").read_text()))
    return results, results.pop("cluster")["joined"]


@pytest.mark.slow
def test_a_batch_job_has_a_step_for_each_slave_and_goes_on_after_it_is_cancelled(slurm, alone):
    command = [*RUN, "--slave-launch-transform", "srun %s"]
    allocation = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2"]
    job = slurm.submit(allocation, [*command, "--listen-address", "localhost:0"], HOLD="held")
    until(lambda: Path("held").exists() or not slurm("squeue", "--noheader").stdout, 300)
    steps = slurm("scontrol", "--oneliner", "show", "step", job).stdout.splitlines()
    slaves = [re.search(r" NodeList=(\w+) Nodes=1 CPUs=2 Tasks=1 ", step) for step in steps]
    assert len(steps) == 3 and {x[1] for x in slaves if x} == {"a", "b"}, steps  # one is the batch
    slurm("scancel", job)
    assert "Traceback" not in slurm.wait() and not Path("run/result.json").exists()
    slurm.submit(["--nodes=1", "--ntasks-per-node=2", "--mem=4000"], command)
    assert "Traceback" not in slurm.wait()
    assert result() == (alone, 2)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["srun %s", "sbatch --wrap=%s"])
def test_a_master_outside_any_job_asks_for_one_for_each_slave(wrapper, slurm, alone):
    done = slurm(*RUN, "--slave-launch-transform", wrapper, "--listen-address", "localhost:0")
    assert done.returncode == 0 and "is a loopback address" in done.stderr, done.stderr
    assert result() == (alone, 2)
    until(lambda: not slurm("squeue", "--noheader").stdout)


@pytest.mark.parametrize(
    ("wrapper", "job"),
    [
        ("srun %s", {}),
        ("nice /usr/bin/srun -p gpu %s", {"SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "a"}),
        ("srun %s", {"SLURM_JOB_NUM_NODES": "1"}),  # under salloc, on the login node
        ("sbatch --wrap=%s", {"SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "a"}),
    ],
)
def test_slaves_that_may_land_elsewhere_need_a_listen_address(wrapper, job, capsys, monkeypatch):
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    words = ["run", SCRIPT, "--workers", 2, "--slave-launch-transform", wrapper]
    status, _, error = in_process(capsys, *words)
    assert status == 2 and "Add --listen-address" in error


def test_the_users_own_options_for_srun_prevail(monkeypatch):
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4", "SLURM_MEM_PER_NODE": "800"}
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE", raising=False)
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    ours = ["srun", "--nodes=1", "--ntasks=1", "--cpus-per-task=4"]
    assert transformed("srun %s", ["x"]) == [*ours, "--exact", "--mem=0", "x"]
    own = ["-c", "2", "--overlap", "--mem-per-cpu=1G"]
    assert transformed(f"srun {' '.join(own)} %s", ["x"]) == [*ours, *own, "x"]
