import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest

from skysift.cli.main import main
from tests.processes import find_unused_address
from tests.support import (
    build_feature,
    generate_texture,
    publish_random_model,
    write_geojson,
    write_raster,
)

pytestmark = pytest.mark.usefixtures("scenes")

SKYSIFT = [sys.executable, "-m", "skysift"]
DOCUMENTED_PICK_KEYS = {
    *("id", "scene", "col", "row", "width", "height"),
    *("rank", "score", "reason", "status"),
}


@contextmanager
def run_service(arguments):
    command = [*SKYSIFT, "serve", *arguments.split(), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"listening on (\S+)", process.stderr.readline())[1]
        finally:
            process.terminate()
    assert process.returncode == 0


def run_process(command):
    return subprocess.run([*SKYSIFT, *command.split()], capture_output=True, text=True)


@pytest.mark.parametrize("mode", ["embedded", "server"])
def test_active_learning_round(run_cli, tmp_path, mode):
    with ExitStack() as services:
        server_option = ""
        metrics_address = find_unused_address()
        if mode == "server":
            inference_address = services.enter_context(
                run_service(f"inference -w remote --metrics {metrics_address}")
            )
            selection_address = services.enter_context(
                run_service(f"selection -w remote --inference {inference_address} --imagery-root .")
            )
            server_option = f"--server {selection_address}"

        def run(command, exit_code=0):
            return run_cli(f"{command} {server_option}", exit_code)

        assert "with 1 object." in run("add first/ --labels labels.json --scale 0.5 --tile-size 64")
        run("add test/ --labels labels.json --split test")
        assert "Added 2 scenes (8 tiles)" in run("add pool/")
        assert re.search("note: .*validation", run("train --task segment --max-steps 2"))

        select_command = "select --budget 3 --strategy hybrid-cluster --out round-1"
        picks = run(f"{select_command} --json")["picks"]
        assert "Picked 3 tiles" in run(select_command)
        assert picks[0].keys() >= DOCUMENTED_PICK_KEYS
        assert "3 pending" in run("status")

        col, row = picks[0]["col"], picks[0]["row"]
        feature = build_feature((col, row, col + 30, row + 30), "ship", pick=picks[0]["id"])
        write_geojson(tmp_path / "labels.geojson", [feature])
        import_command = "import labels.geojson --batch round-1 --all-reviewed"
        assert "--new-class" in run(import_command, exit_code=2)
        assert "3 done" in run(f"{import_command} --new-class ship")

        assert run("train --task segment --max-steps 2 --json")["started_from"] == 1
        evaluation = run("evaluate --json")
        assert evaluation["version"] == 2
        assert 0 <= evaluation["ap50"] <= 1
        assert "Half-area curve" in run("evaluate --model segment:1")
        assert "segment:1" in run("models rollback")
        assert re.search(r"segment:1 +yes", run("models"))
        run("models promote segment:2")
        assert "Returned 0 picks" in run("release round-1")

        status = run("status --json")
        assert (status["scenes"], status["tiles"], status["pending"]) == (4, 16, 0)
        assert status["objects"] == {"plane": 2, "ship": 1}
        assert status["models"][0]["version"] == 2
        if mode == "server":
            assert not (tmp_path / "skysift-workspace").exists()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            metrics = opener.open(f"http://{metrics_address}").read()
            assert b'code="OK",method="ModelInfer"' in metrics


def test_output_commands_report_their_files(run_cli, tmp_path):
    run_cli("add first --labels labels.json --tile-size 64")
    publish_random_model(tmp_path / "skysift-workspace/models")
    assert "Wrote 1 object on 1 scene to all.json" in run_cli("export all.json")
    assert "--overwrite" in run_cli("export --out all.json", exit_code=2)
    assert "Wrote 2 maps" in run_cli("predict pool --out objects.gpkg --probability")
    assert "Wrote report.html" in run_cli("report")
    (tmp_path / "first").rename(tmp_path / "moved")
    assert "1 scene" in run_cli("relocate first moved")


@pytest.mark.parametrize("command", ["status", "add pool --dry-run"])
def test_command_creates_no_workspace(run_cli, tmp_path, command):
    run_cli(command)
    assert not (tmp_path / "skysift-workspace").exists()


@pytest.mark.parametrize(
    ("command", "exit_code", "expected_text"),
    [
        ("", 2, "select"),
        ("choose", 2, "'choose'"),
        ("select --budget 0 --out out", 2, "budget is 0"),
        ("select --budget many --out out", 2, "--budget"),
        ("select --budget 1 --strategy best --out out", 2, "hybrid-cluster"),
        ("select --budget 1 --out labels.json/out", 1, "labels.json"),
        ("select --budget 1 --out out -w typo", 2, "no workspace at typo"),
        ("train --task segment", 1, "skysift add PATH --labels FILE"),
        ("train --max-minutes 0", 2, "minutes is 0"),
        ("evaluate", 1, "skysift train"),
        ("add missing/", 2, "missing"),
        ("add labels.json", 2, "labels.json"),
        ("add first --labels missing.json", 2, "missing.json"),
        ("import labels.json --batch pool", 2, "request.json"),
        ("export", 2, "--out"),
        ("models promote", 2, "NAME:VERSION"),
        ("models promote absent:1", 2, "skysift models"),
        ("models --min-size 64", 2, "--min-size"),
        ("backup copy --ledger postgresql://host/ledger", 2, "pg_dump"),
        ("serve inference --listen 0.0.0.0:0", 2, "--insecure"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_nothing(
    run_cli, tmp_path, command, exit_code, expected_text
):
    run_cli("add pool")
    previous_state = run_cli("status --json"), sorted(tmp_path.iterdir())
    assert expected_text in run_cli(command, exit_code)
    assert (run_cli("status --json"), sorted(tmp_path.iterdir())) == previous_state


@pytest.mark.parametrize(
    "command",
    [
        "select --budget 1 --strategy mc-dropout --out out",
        "serve selection --imagery-root missing",
        "train --watch --max-steps 0",
    ],
)
def test_error_is_not_repeated_by_a_log_line(run_cli, command):
    run_cli("add pool")
    process = run_process(command)
    assert process.returncode in (1, 2)
    assert re.fullmatch(r"skysift: .*\n", process.stderr)


def test_notes_name_flags_except_in_the_json_object(capsys, tmp_path):
    (tmp_path / "yolo").mkdir()
    (tmp_path / "yolo/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    assert main(["add", "first", "--labels", "yolo", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert any("`class_names`" in note for note in json.loads(stdout)["notes"])
    assert "--class-names" in stderr


def test_unreachable_service_is_named(run_cli, tmp_path):
    closed_address = find_unused_address()
    select_command = "select --budget 1 --out out --server"
    message = run_cli(f"{select_command} {closed_address}", exit_code=3)
    assert closed_address in message
    assert "skysift serve selection" in message
    with run_service(f"selection --inference {closed_address} --imagery-root pool") as address:
        run_cli(f"add pool --server {address}")
        message = run_cli(f"{select_command} {address}", exit_code=3)
        assert closed_address in message
        assert "skysift serve inference" in message
        assert run_cli(f"status --json --server {address}")["scenes"] == 2
    assert not (tmp_path / "out").exists()


def test_quick_commands_do_not_import_torch(run_cli, tmp_path):
    run_cli("add pool")
    publish_random_model(tmp_path / "skysift-workspace/models")
    write_geojson(tmp_path / "labels.geojson", [build_feature((1, 1, 9, 9), scene="c.tif")])
    script = (
        "import sys; from skysift.cli.main import main\n"
        "assert main(['status']) == main(['import', 'labels.geojson']) == main(['models']) == 0\n"
        "assert not {'torch', 'numba'} & sys.modules.keys()"
    )
    assert b"segment:1" in subprocess.check_output([sys.executable, "-c", script])


def test_training_prints_no_leak_warnings_at_exit(run_cli):
    run_cli("add first --labels labels.json --tile-size 64")
    process = run_process("train --max-steps 1")
    assert process.returncode == 0
    assert "nanobind" not in process.stderr
    # A progress line is printed every 10 s, so a slow machine may print a few.
    assert len(process.stderr.splitlines()) <= 3


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_selection_resumes(run_cli, tmp_path, signal_number):
    write_raster(tmp_path / "pool/large.tif", generate_texture(1024, 1024))
    run_cli("add pool --tile-size 64")
    publish_random_model(tmp_path / "skysift-workspace/models")
    select_command = "select --budget 20 --strategy mc-dropout --out out"
    with subprocess.Popen(
        [*SKYSIFT, *select_command.split()],
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (tmp_path / "out/request.json").exists():
            time.sleep(0.02)
        time.sleep(0.5)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode in (130, -signal.SIGKILL)
    assert len(run_cli(f"{select_command} --json")["picks"]) == 20
    assert run_cli("status --json")["pending"] == 20
