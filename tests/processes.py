"""Fixtures for tests with real processes."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met in {timeout_seconds} s"
        time.sleep(0.05)
    return result


def find_program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH")


def find_unused_address():
    """Return a loopback HOST:PORT on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def fetch_metric(metrics_address, name):
    """Return the value of the Prometheus sample `name` from a service's --metrics address."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{metrics_address}/metrics") as response:
        text = response.read().decode()
    return float(re.search(rf"^{re.escape(name)} (\S+)", text, re.MULTILINE)[1])


def read_peak_gigabytes(process_id):
    """Return the peak resident memory of a cleanup process."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e9


@pytest.fixture
def start_process(tmp_path):
    """Return a function that starts a program in `tmp_path`. It is stopped after the test."""
    with ExitStack() as cleanup:

        def stop_process(process):
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()

        def start(*arguments, **options):
            log_path = tmp_path / f"{time.monotonic_ns()}.log"
            with log_path.open("w") as output:
                streams = {"stdout": subprocess.DEVNULL, "stderr": output}
                process = subprocess.Popen(
                    list(map(str, arguments)), cwd=tmp_path, **streams | options
                )
            cleanup.enter_context(process)
            cleanup.callback(stop_process, process)
            return process, log_path

        yield start


@pytest.fixture
def start_skysift(start_process):
    """Return a function that starts a `skysift` service, and waits until it is ready."""

    def start(command):
        arguments = command.split()
        arguments += ["--listen", "127.0.0.1:0"] * (
            arguments[0] == "serve" and "--listen" not in arguments
        )
        process, log_path = start_process(sys.executable, "-m", "skysift", *arguments)
        wait_until(lambda: re.search("listening|watching", log_path.read_text()) or process.poll())
        address_match = re.search(r"listening on (\S+)", log_path.read_text())
        assert process.poll() is None, log_path.read_text()
        return SimpleNamespace(
            process=process,
            address=address_match and address_match[1],
            lines=lambda: list(map(json.loads, log_path.read_text().splitlines())),
        )

    return start
