"""Starts a private one-node SLURM cluster on the loopback interface. Its daemons are child processes of the test."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.command import wait_until

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"  # The daemons are installed in these system folders.


def why_unavailable():
    """Return why a private SLURM cannot start here, or None if it can."""
    if not all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        return "SLURM is not installed (Debian's slurm-wlm and munge)"
    if os.geteuid() != 0:
        return "a private SLURM needs root"
    # SLURM listens on whatever the host's name resolves to.
    with contextlib.suppress(OSError):
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    return "a private SLURM needs a host name that resolves to loopback"


class Slurm:
    """Runs commands against the private cluster: `slurm("squeue")` returns what that prints."""

    def __init__(self, folder):
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}

    def __call__(self, *command):
        words = [str(word) for word in command]
        process = subprocess.run(words, env=self.environment, capture_output=True, text=True, cwd="/tmp")
        assert process.returncode == 0, process.stderr
        return process.stdout

    def wait_for(self, job_id):
        """Wait until all tasks of a job have left the queue."""
        wait_until(lambda: str(job_id) not in self._queued_job_ids(), seconds=200)

    def is_idle(self):
        return self("sinfo", "--noheader", "--format=%t").strip() == "idle"

    def _queued_job_ids(self):
        return self("squeue", "--noheader", "--format=%F").split()


def _free_ports(count):
    """Return distinct ports on loopback. All are held open together, so that none is given out twice."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _configuration(folder):
    """Return the text of slurm.conf for a cluster that keeps all its files in this folder."""
    host = socket.gethostname().partition(".")[0]
    address = socket.gethostbyname(socket.gethostname())
    controller_port, node_port = _free_ports(2)
    settings = {
        "ClusterName": "tests",
        "SlurmUser": "root",
        "SlurmctldHost": f"{host}({address})",
        "SlurmctldPort": controller_port,
        "SlurmdPort": node_port,
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        # A requeued job cannot restart until its credential has expired, so make that take only 5 seconds.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder / "controller",
        "SlurmdSpoolDir": folder / "node",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",  # Accept the CPU count below, even if the machine has fewer.
        "NodeName": f"{host} NodeAddr={address} CPUs=8",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    return "".join(f"{name}={value}\n" for name, value in settings.items())


@contextlib.contextmanager
def private_slurm():
    """Start the daemons, yield a Slurm once its node is ready, and then cancel all jobs and stop the daemons."""
    with contextlib.ExitStack() as stack:
        # The folder needs a short path, because it holds Unix sockets, whose paths are limited to about 100 bytes.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        slurm = Slurm(folder)
        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "controller").mkdir()
        (folder / "node").mkdir()
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=slurm.environment))
            stack.callback(daemon.terminate)

        start(
            "munged",
            "--foreground",
            "--force",
            f"--key-file={folder}/munge.key",
            f"--socket={folder}/munge.socket",
            f"--pid-file={folder}/munge.pid",
            f"--seed-file={folder}/munge.seed",
        )
        wait_until((folder / "munge.socket").exists, seconds=20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(slurm.is_idle, seconds=60)
        stack.callback(slurm, "scancel", "--partition=all")
        yield slurm
