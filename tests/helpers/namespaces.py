"""A real Ray cluster on one machine. Each node has a network namespace of its own, and none has a route out."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import constants

from tests.helpers.fakes import wait_until

HEAD = "10.77.0.1"


def find_skip_reason():
    """Return why network namespaces cannot be created here, or None."""
    if not shutil.which("ip"):
        return "iproute2 is not installed"
    name = f"gsvln-{secrets.token_hex(4)}"
    result = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True, check=False)
    subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)
    return result.stderr.strip() if result.returncode else None


class Cluster:
    """Node 0 is the head, which has no CPUs. Every other node has one."""

    def __init__(self, home):
        self.home = home
        self.names = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(self.home),
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN_PATH": str(self.home / "token"),
            "GLOO_SOCKET_IFNAME": "eth0",
            "CUDA_VISIBLE_DEVICES": "",
        }

    @classmethod
    def create_empty(cls):
        """Create a cluster without hosts, with a private HOME that keeps Ray from querying cloud metadata."""
        home = Path(tempfile.mkdtemp(prefix="gsvln-", dir="/tmp"))
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (home / "token").write_text(secrets.token_hex(32))
        return cls(home)

    def add_host(self):
        """Add a namespace with an address but without Ray, and return its index."""
        index = len(self.names)
        name = f"{self.home.name}-{index}"
        _run_ip("netns", "add", name)
        self.names.append(name)
        if index:
            _run_ip("-n", self.names[0], "link", "add", f"to{index}", "type", "veth", "peer", "eth0", "netns", name)
            _run_ip("-n", self.names[0], "link", "set", f"to{index}", "master", "eth0", "up")
        else:
            _run_ip("-n", name, "link", "add", "eth0", "address", "02:00:00:00:00:01", "type", "bridge")
        _run_ip("-n", name, "address", "add", f"10.77.0.{index + 1}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _run_ip("-n", name, "link", "set", device, "up")
        return index

    def add_node(self, unshared_directory=None):
        """Add a host and start Ray on it. The node sees `unshared_directory` as a private, empty tmpfs."""
        index = self.add_host()
        head = ["--head", "--num-cpus=0", "--dashboard-host=127.0.0.1", f"--temp-dir={self.home}/ray"]
        start = ["ray", "start", *([f"--address={HEAD}:6379", "--num-cpus=1"] if index else head)]
        start += [f"--node-ip-address=10.77.0.{index + 1}", "--object-store-memory=100000000", "--disable-usage-stats"]
        mount = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', unshared_directory] if unshared_directory else []
        with self.start_process(*mount, *start, node=index) as process:
            assert process.wait(240) == 0, self.read_output()
        return index

    def start_process(self, *command, node=0):
        with (self.home / "output").open("w") as output:
            arguments = ["ip", "netns", "exec", self.names[node], *command]
            return subprocess.Popen(arguments, env=self.environment, stdout=output, stderr=output, cwd=self.home)

    def submit_job(self, *arguments):
        return self.start_process("python", "-m", "gsvln", "submit", "--", *arguments)

    def read_output(self):
        """Return the output of the last command."""
        return (self.home / "output").read_text()

    def kill_node(self, node):
        def kill_processes():
            """Return whether none was left to kill."""
            pids = subprocess.check_output(["ip", "netns", "pids", self.names[node]]).split()
            for pid in pids:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(int(pid)).kill()
            return not pids

        wait_until(kill_processes)

    def close(self):
        for node, name in enumerate(self.names):
            self.kill_node(node)
            _run_ip("netns", "delete", name)
        shutil.rmtree(self.home, ignore_errors=True)


def _run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)
