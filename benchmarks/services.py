"""Runs Skysift's services in separate processes."""

import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from selection_service.scoring.inference_client import InferenceClient


class Service(NamedTuple):
    """A running service."""

    address: str
    process_id: int


@contextmanager
def run_service(name: str, *arguments: str | Path) -> Iterator[Service]:
    """Run `skysift serve NAME` on an unused loopback port, for the duration of the block."""
    command = [sys.executable, "-m", "skysift", "serve", name, "--listen", "127.0.0.1:0"]
    # The log goes to a file, because a full pipe would block the service.
    with (
        NamedTemporaryFile() as log_file,
        subprocess.Popen([*command, *arguments], stderr=log_file) as process,
    ):
        log_path = Path(log_file.name)
        try:
            while not (match := re.search(r"listening on (\S+) ", log_path.read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"the {name} service did not start: {log_path.read_text()}")
                time.sleep(0.05)
            yield Service(match[1], process.pid)
        finally:
            process.terminate()


@contextmanager
def serve_models(repository_directory: Path) -> Iterator[InferenceClient]:
    """Run an inference service on `repository_directory`, and yield a client of it."""
    with (
        run_service("inference", "--models", repository_directory) as service,
        closing(InferenceClient(service.address)) as client,
    ):
        yield client


def find_unused_port() -> int:
    """Return a loopback port on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch_metric(metrics_address: str, name: str) -> float:
    """Return the value of the Prometheus sample `name` from a service's --metrics address."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{metrics_address}/metrics") as response:
        lines = response.read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))
