import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import shapely
from scipy import stats

import skysift
from skysift import Task
from skysift.cli.main import main
from skysift.results import ComparisonResult, StudyResult, StudyRunResult
from skysift.simulation.config import StudyConfig
from skysift.simulation.scene_split import split_scenes
from skysift.simulation.statistics import (
    AHEAD,
    NO_DIFFERENCE,
    compare_strategies,
    compute_cost_to_reach,
)
from skysift.simulation.study import run_study
from skysift.simulation.study_report import write_study_report
from skysift_core.errors import (
    InvalidArgumentError,
    OutputExistsError,
    RequestMismatchError,
    StudyIncompleteError,
    UnknownStrategyError,
)
from skysift_core.imagery.scene import Scene
from skysift_core.runtime.progress import ignore_progress
from skysift_core.snapshot import LabelledScene, SceneObject
from tests.processes import wait_until
from tests.support import (
    GEOREFERENCED_PROFILE,
    build_coco,
    draw_bright_boxes,
    publish_random_model,
    write_json,
    write_raster,
)

CONFIG = StudyConfig(
    ["random", "random", "hybrid-cluster", "unlimited"], budget=2, rounds=2, seeds=2, max_steps=2
)
# Unescaped, this is an HTML tag followed by invalid matplotlib mathtext.
MARKUP_NAME = "<script>$x^$"


class FinishedStudy(NamedTuple):
    directory: Path
    result: StudyResult


def write_dataset(directory, get_label_offset=lambda scene_name: 0):
    """Write five scenes of four tiles and two objects each. Return their directory and labels."""
    boxes_by_scene = {}
    for index in range(5):
        name = f"{index}.tif"
        boxes = [(9 + 5 * index, 9, 29 + 5 * index, 30), (70, 75 + index, 95, 100)]
        write_raster(directory / "scenes" / name, draw_bright_boxes(boxes, 128, 128, index))
        boxes_by_scene[name] = np.add(boxes, get_label_offset(name)).tolist()
    label_path = write_json(directory / "truth.json", build_coco(boxes_by_scene, MARKUP_NAME))
    return directory / "scenes", label_path


def run_small_study(directory, config, progress=ignore_progress, **dataset_options):
    scene_directory, label_path = write_dataset(directory, **dataset_options)
    return run_study(
        [str(scene_directory)], label_path, directory / "study", config, {"tile_size": 64}, progress
    )


def read_picks(directory, arm_name, round_index=1):
    path = directory / f"study/seed-0/{arm_name}/round-{round_index}-0/batch.geojson"
    picks = [feature["properties"] for feature in json.loads(path.read_text())["features"]]
    return [(pick["scene"], pick["col"], pick["row"], pick["score"]) for pick in picks]


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    return FinishedStudy(directory, run_small_study(directory, CONFIG))


def test_arms_have_equal_start_budget_and_training_steps(finished_study):
    directory, result = finished_study
    runs = result["runs"]
    for seed in (0, 1):
        assert len({run["ap50"] for run in runs if (run["seed"], run["round"]) == (seed, 0)}) == 1
    for run in runs:
        is_fully_labelled = run["strategy"] == "unlimited" and run["round"] > 0
        expected_tiles = 16 if is_fully_labelled else 4 + 2 * run["round"]
        assert run["tiles"] == expected_tiles == 16 * run["area"]
        assert run["steps"] == (4 if is_fully_labelled else 2)
        assert run["found"][MARKUP_NAME] == run["objects"] / 8
    assert read_picks(directory, "random") != read_picks(directory, "random-2")
    assert {comparison["verdict"] for comparison in result["comparisons"]} == {NO_DIFFERENCE}


def test_study_result_has_the_declared_keys_and_equals_the_stored_json(finished_study):
    directory, result = finished_study
    assert result.keys() == StudyResult.__required_keys__
    assert result["runs"][0].keys() == StudyRunResult.__required_keys__
    assert result["comparisons"][0].keys() == ComparisonResult.__required_keys__
    stored = json.loads((directory / "study/results.json").read_text())
    assert repr(stored) == repr({"format_version": 1, **result})


def test_start_steps_apply_only_to_the_initial_model(tmp_path):
    config = replace(CONFIG, strategies=["auto"], rounds=1, seeds=1, start_steps=3)
    assert [run["steps"] for run in run_small_study(tmp_path, config)["runs"]] == [3, 2]


def test_rounds_continue_after_the_pool_is_exhausted(tmp_path):
    config = replace(CONFIG, strategies=["random-whole-pool"], budget=20, seeds=1, max_steps=1)
    runs = run_small_study(tmp_path, config)["runs"]
    assert [(run["cost"], run["tiles"]) for run in runs] == [(0, 4), (12, 16), (12, 16)]


def test_selection_is_independent_of_the_ground_truth_of_the_pool(finished_study, tmp_path):
    with skysift.Client(finished_study.directory / "study/seed-0/start") as client:
        labelled_names = {labelled.scene.name for labelled in client.snapshot().scenes}
    assert len(labelled_names) == 2
    config = replace(CONFIG, strategies=["hybrid-cluster"], seeds=1)
    run_small_study(
        tmp_path, config, get_label_offset=lambda name: 0 if name in labelled_names else 25
    )
    expected_picks = read_picks(finished_study.directory, "hybrid-cluster")
    assert read_picks(tmp_path, "hybrid-cluster") == expected_picks
    with closing(sqlite3.connect(tmp_path / "study/seed-0/hybrid-cluster/ledger.sqlite")) as ledger:
        assert ledger.execute("SELECT count(*) FROM objects").fetchone()[0] < 10


def test_resumed_study_equals_uninterrupted_study(finished_study, tmp_path):
    def interrupt_last_evaluation(stage, completed_count, total_count):
        if "round 2" in stage and "segment:3" in stage:
            raise KeyboardInterrupt

    config = replace(CONFIG, strategies=["hybrid-cluster"], seeds=1)
    with pytest.raises(KeyboardInterrupt):
        run_small_study(tmp_path, config, interrupt_last_evaluation)
    with pytest.raises(StudyIncompleteError):
        write_study_report(tmp_path / "study", tmp_path / "report.html")
    expected_runs = [
        run
        for run in finished_study.result["runs"]
        if (run["strategy"], run["seed"]) == ("hybrid-cluster", 0)
    ]
    assert run_small_study(tmp_path, config)["runs"] == expected_runs
    with pytest.raises(RequestMismatchError, match="budget 2"):
        run_small_study(tmp_path, replace(config, budget=3))


def test_workers_exit_with_their_parent_and_select_the_same_picks(
    finished_study, tmp_path, start_process
):
    scene_directory, label_path = write_dataset(tmp_path)
    arguments = (
        f"simulate {scene_directory} --labels {label_path} --out {tmp_path}/study --tile-size 64 "
        "--strategies random,random --budget 2 --rounds 2 --seeds 2 --max-steps 2 --jobs 2"
    ).split()
    process, _ = start_process(sys.executable, "-m", "skysift", *arguments, stdout=subprocess.PIPE)
    wait_until(lambda: any(tmp_path.glob("study/seed-*/given.coco")))
    process.kill()
    process.communicate(timeout=20)  # The pipe stays open while any worker is alive.
    assert not any(tmp_path.glob("study/seed-*/random*"))
    assert main(arguments) == 0
    for arm_name, round_index in product(("random", "random-2"), (1, 2)):
        expected_picks = read_picks(finished_study.directory, arm_name, round_index)
        assert read_picks(tmp_path, arm_name, round_index) == expected_picks


def test_detection_budget_is_charged_for_ground_truth_objects(tmp_path, capsys):
    scene_directory, label_path = write_dataset(tmp_path)
    arguments = (
        f"simulate {scene_directory} --labels {label_path} --out {tmp_path}/study --tile-size 64 "
        "--task detect --strategies real-entropy,object-random --budget 3 --rounds 1 --seeds 1 "
        "--max-steps 2 --json"
    ).split()
    assert main(arguments) == 0
    for run in json.loads(capsys.readouterr().out)["runs"][1::2]:
        assert 3 <= run["cost"] <= 4
        assert run["cost"] >= max(run["queries"], run["objects"] - 2)


@pytest.mark.parametrize(
    ("start", "expected_size"), [("weak", 3), ("strong", 27), ("per-class", 5), ("7", 7)]
)
def test_split_partitions_the_scenes_and_only_the_start_depends_on_the_seed(start, expected_size):
    def build_scene(index):
        class_names = ["common"] * 5 + (["rare"] if index % 20 == 0 else [])
        objects = [SceneObject(class_name, shapely.Point(0, 0)) for class_name in class_names]
        return LabelledScene(Scene(str(index), "", 1, 1, 1, ""), [], objects)

    scenes = [build_scene(index) for index in range(100)]
    first, second = (split_scenes(scenes, replace(CONFIG, start=start), seed) for seed in (0, 1))
    assert first.test == second.test
    assert first.start != second.start
    scene_names = [labelled.scene.name for subset in first for labelled in subset]
    assert sorted(scene_names) == sorted(map(str, range(100)))
    assert len(first.start) == expected_size
    if start == "per-class":
        assert any(name == "rare" for scene in first.start for name, _ in scene.objects)


def build_runs(ap50_by_strategy):
    """Return runs that cost 10 per round, from each strategy's AP50 [seed_count, round_count]."""
    return [
        {"strategy": strategy, "seed": seed, "round": index, "cost": 10 * index, "ap50": ap50}
        for strategy, curves in ap50_by_strategy.items()
        for seed, curve in enumerate(curves)
        for index, ap50 in enumerate(curve)
    ]


def list_significant_strategies(ap50_by_strategy, baseline=None):
    comparisons = compare_strategies(build_runs(ap50_by_strategy), baseline)["comparisons"]
    return [item["strategy"] for item in comparisons if item["verdict"] != NO_DIFFERENCE]


@pytest.mark.parametrize("outlier_deviation", [1, 3])
def test_false_positive_rate_is_near_the_significance_level(outlier_deviation):
    rng = np.random.default_rng(0)
    deviations = {"random": 1, "random-2": outlier_deviation, "random-3": 1, "random-4": 1}
    has_false_positive = []
    for _ in range(300):
        ap50 = {name: rng.normal(0, deviation, (4, 3)) for name, deviation in deviations.items()}
        has_false_positive.append(bool(list_significant_strategies(ap50)))
    assert np.mean(has_false_positive) < 0.08


def test_three_seeds_detect_a_large_gain_among_many_strategies():
    rng = np.random.default_rng(0)
    is_detected = []
    for _ in range(50):
        ap50 = {name: rng.normal(0.5, 0.01, (3, 2)) for name in "abcdefg"}
        ap50["a"] += 0.05
        is_detected.append(list_significant_strategies(ap50, baseline="g") == ["a"])
    assert np.mean(is_detected) > 0.8


def test_gain_is_measured_at_equal_cost():
    runs = build_runs({"random": [[0, 0.1, 0.2]] * 3, "greedy": [[0, 0.2, 0.4]] * 3})
    for run in runs:
        if run["strategy"] == "greedy":
            run["cost"] *= 2
    assert compare_strategies(runs)["comparisons"][0]["gain"]["mean"] == pytest.approx(0)


def test_gain_interval_matches_a_paired_t_test():
    baseline_ap50 = np.add.outer([0, 0.2, 0.4], [0.1, 0.2, 0.3])
    improved_ap50 = baseline_ap50 + np.outer([0.19, 0.2, 0.21], [0, 1, 1])
    runs = build_runs({"auto": improved_ap50, "random": baseline_ap50})
    [comparison] = compare_strategies(runs)["comparisons"]
    t_test = stats.ttest_rel(improved_ap50[:, 1:].mean(1), baseline_ap50[:, 1:].mean(1))
    gain = comparison["gain"]
    assert (gain["low"], gain["high"]) == pytest.approx(t_test.confidence_interval())
    assert comparison["verdict"] == AHEAD
    assert comparison["share_of_labels"] == pytest.approx(1 / 3)


def test_cost_to_reach_is_none_for_a_curve_below_the_target():
    assert compute_cost_to_reach(np.array([0, 10]), np.array([0.1, 0.2]), 0.3) is None


@pytest.mark.parametrize(
    ("changes", "error_class", "named_value"),
    [
        ({"strategies": ["randm"]}, UnknownStrategyError, "randm"),
        ({"strategies": ["real-entropy"]}, UnknownStrategyError, "detect"),
        (
            {"strategies": ["unstable-objects"], "task": Task.DETECT},
            UnknownStrategyError,
            "segment",
        ),
        ({"strategies": ["real-dmal"], "task": Task.DETECT}, InvalidArgumentError, "`dmal`"),
        ({"start": "0"}, InvalidArgumentError, "`start`"),
        ({"baseline": "unlimited"}, InvalidArgumentError, "`baseline`"),
    ],
)
def test_config_rejects_invalid_settings(changes, error_class, named_value):
    with pytest.raises(error_class, match=named_value):
        replace(CONFIG, **changes)


@pytest.fixture
def report_paths(finished_study, client, box_model, tmp_path):
    """The report on the study, and the report on a workspace with a model and four picks."""
    study_report, workspace_report = tmp_path / "study.html", tmp_path / "workspace.html"
    test_boxes = [(10, 10, 30, 30)]
    test_scene = write_raster(tmp_path / "test.tif", draw_bright_boxes(test_boxes, 64, 64))
    label_path = write_json(tmp_path / "labels.json", build_coco({test_scene.name: test_boxes}))
    client.add(test_scene, label_path, split="test", tile_size=64)
    pixels = draw_bright_boxes([(70, 70, 90, 99)])
    client.add(write_raster(tmp_path / f"{MARKUP_NAME}.tif", pixels, **GEOREFERENCED_PROFILE))
    assert "no batch" in client.report(workspace_report)["notes"][0]
    client.select(4)
    assert client.report(workspace_report)["notes"] == []
    write_study_report(finished_study.directory / "study", study_report)
    return study_report, workspace_report


def test_reports_are_self_contained_and_escape_names(report_paths, client, tmp_path):
    study_html, workspace_html = (path.read_text() for path in report_paths)
    assert NO_DIFFERENCE in study_html
    assert "&lt;script&gt;$x^$.tif" in workspace_html
    for html, image_count in ((study_html, 5), (workspace_html, 4 + 4)):
        assert re.findall(r'(?:src|href)="(.{5})', html) == ["data:"] * image_count
        assert "<script" not in html
    with pytest.raises(OutputExistsError):
        client.report(tmp_path / "labels.json")


def test_report_command_writes_the_report_on_a_study(finished_study, tmp_path):
    report_path = tmp_path / "study.html"
    assert main(["report", str(finished_study.directory / "study"), "--out", str(report_path)]) == 0
    assert NO_DIFFERENCE in report_path.read_text()


def test_report_shows_every_pick_of_a_detection_batch(client, pool, models, tmp_path):
    publish_random_model(models, "detect")
    pick_count = client.select(10)["size"]
    client.report(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert html.count("image/jpeg") == pick_count
    assert "Embedding space" in html


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_every_image_loads_in_a_browser(report_paths, tmp_path):
    # Each frame appends the number of its decoded images to the title of the parent page.
    count_expression = "[...this.contentDocument.images].filter(i => i.naturalWidth).length"
    parent_page = tmp_path / "parent.html"
    parent_page.write_text(
        "".join(
            f'<iframe src="{path.name}" onload="document.title += {count_expression} + \'+\'">'
            "</iframe>"
            for path in report_paths
        )
    )
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--allow-file-access-from-files",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        parent_page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert sorted(re.search(r"<title>(.*)\+</title>", dom)[1].split("+")) == ["5", "8"]
