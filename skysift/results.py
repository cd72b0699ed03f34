"""The results of the `Client` methods and of the commands.

Each result is a plain dictionary of JSON types, equal to what the command prints with `--json`.
Tasks, splits, kinds, statuses and units are the string values of their enums. `notes` holds
one-line warnings and remarks for the user, whose wording is not stable.
"""

from typing import Any, NotRequired, TypedDict


class AddResult(TypedDict):
    """The result of `Client.add`."""

    added: int
    """The number of new scenes."""
    already_known: int
    """The number of scenes that were registered before."""
    tiles: int
    """The number of tiles in the new scenes."""
    reviewed_scenes: int
    """The number of scenes that the label file marks as fully reviewed."""
    unreviewed_scenes: int
    """The number of scenes that the label file does not cover."""
    objects: int
    """The number of labelled objects on the scenes."""
    labels_of_other_images: int
    """The number of labels that were omitted because they lie on none of the scenes."""
    notes: list[str]
    """Warnings and remarks."""
    objects_by_class: dict[str, int]
    """The number of labelled objects per class."""
    new_classes: list[str]
    """The classes that the label file added to the workspace."""


class SceneResult(TypedDict):
    """One registered scene, as `Client.scenes` lists it."""

    name: str
    """The file name, with as many parent directories as make it unique."""
    path: str
    """The absolute path or S3 URL."""
    width: int
    """The width in native pixels."""
    height: int
    """The height in native pixels."""
    bands: int
    """The number of bands that are read, excluding an alpha band."""
    dtype: str
    """The NumPy data type name, such as "uint16"."""
    crs: str
    """The CRS as WKT, or "" if the scene is not georeferenced."""
    transform: list[float]
    """The affine coefficients a to f: x = a * col + b * row + c, y = d * col + e * row + f."""
    split: str
    """A `Split` value."""
    band_numbers: list[int]
    """The 1-based bands that are read, or [] for all except an alpha band."""
    scale: float
    """The factor that resamples the scene to the workspace's `gsd`, or 1."""
    fingerprint: str
    """A digest of the file's content at registration."""


class RelocateResult(TypedDict):
    """The result of `Client.relocate`."""

    relocated: int
    """The number of scenes whose path changed."""


class PickResult(TypedDict):
    """One pick of a batch. Windows are in the scene's native pixels."""

    id: str
    """The pick's unique id."""
    scene: str
    """The scene's name."""
    col: int
    """The left edge of the window to label."""
    row: int
    """The top edge of the window to label."""
    width: int
    """The width of the window to label."""
    height: int
    """The height of the window to label."""
    rank: int
    """The 1-based position in selection order."""
    score: float
    """The strategy's score."""
    reason: str
    """A short explanation of why the strategy selected the pick."""
    kind: str
    """A `PickKind` value."""
    cost: int
    """The part of the budget that the pick uses, in the batch's `unit`."""
    status: str
    """A `PickStatus` value."""
    chip: str
    """The path of the chip, relative to the batch directory."""
    chip_col: int
    """The left edge of the chip, which shows the window and a margin."""
    chip_row: int
    """The top edge of the chip."""
    chip_width: int
    """The width of the chip."""
    chip_height: int
    """The height of the chip."""
    georeferenced: bool
    """Whether `corners` is in longitude and latitude, as opposed to pixels."""
    corners: list[list[float]]
    """The four corners of the window, each as [x, y]."""


class BatchResult(TypedDict):
    """The result of `Client.select` and `Client.batch`."""

    id: str
    """The batch's unique id."""
    strategy: str
    """The strategy that ran, which is never "auto"."""
    model: str
    """The model as NAME:VERSION, or "" if none was used."""
    unit: str
    """A `BudgetUnit` value."""
    size: int
    """The number of picks."""
    notes: list[str]
    """Warnings and remarks."""
    cost: int
    """The sum of the picks' costs. In objects, the last pick may take it over the budget."""
    picks: list[PickResult]
    """The picks in selection order."""
    files: NotRequired[list[str]]
    """The paths of the batch files, excluding chips. Only from `Client.select` with `out`."""


class ReleaseResult(TypedDict):
    """The result of `Client.release`."""

    released: int
    """The number of picks that returned to the pool."""


class ImportResult(TypedDict):
    """The result of `Client.import_labels`."""

    done: int
    """The number of picks that are done after the import."""
    skipped: int
    """The number of picks that are skipped after the import."""
    pending: int
    """The number of picks that are still pending after the import."""
    objects: int
    """The number of labels that were matched to a scene."""
    changed: bool
    """False if the ledger already contained everything in the file."""
    notes: list[str]
    """Warnings and remarks."""
    objects_by_class: dict[str, int]
    """The number of matched labels per class."""
    new_classes: list[str]
    """The classes that the file added to the workspace."""


class ExportResult(TypedDict):
    """The result of `Client.export`."""

    file: str
    """The path of the label file."""
    scenes: int
    """The number of labelled scenes."""
    objects: int
    """The number of exported objects."""
    objects_by_class: dict[str, int]
    """The number of exported objects per class."""


class PredictResult(TypedDict):
    """The result of `Client.predict`."""

    model: str
    """The model as NAME:VERSION."""
    file: str
    """The path of the vector file."""
    scenes: int
    """The number of input scenes."""
    objects: int
    """The number of predicted objects."""
    objects_by_class: dict[str, int]
    """The number of predicted objects for each of the model's classes."""
    maps: list[str]
    """The paths of the probability and uncertainty rasters."""
    notes: list[str]
    """Warnings and remarks."""


class ReportResult(TypedDict):
    """The result of writing the report of a workspace or a study."""

    file: str
    """The path of the HTML file."""
    notes: list[str]
    """Warnings and remarks, which the page also shows."""


class ServedModelResult(TypedDict):
    """A model that the inference service serves."""

    name: str
    """The model's name."""
    version: int
    """The served version."""
    task: str
    """A `Task` value."""


class OpenBatchResult(TypedDict):
    """A batch that has pending picks."""

    id: str
    """The batch's id."""
    pending: int
    """The number of pending picks."""


class StatusResult(TypedDict):
    """The result of `Client.status`."""

    scenes: int
    """The number of registered scenes."""
    tiles: int
    """The number of tiles."""
    pending: int
    """The number of picks that await labels."""
    objects: dict[str, int]
    """The number of labelled objects per class."""
    models: list[ServedModelResult]
    """The served models."""
    splits: dict[str, int]
    """The number of scenes per `Split` value."""
    reviewed_tiles: int
    """The number of fully reviewed tiles."""
    tile_size: int
    """The tile size in pixels, after scaling."""
    scale: float
    """The factor by which scenes are resampled."""
    open_batches: list[OpenBatchResult]
    """The latest 1,000 batches that have pending picks."""
    model_repository: str
    """The directory that the inference service serves, or "" if it does not report one."""
    inference_error: str
    """The reason why the served models could not be listed, or ""."""
    reviewed_regions: int
    """The number of region and box picks that are done."""
    gsd: float
    """The workspace's resolution in metres per pixel, or 0 for each scene's native resolution."""
    new_answers: int
    """The number of labelled picks and scenes in the pool."""
    notes: NotRequired[list[str]]
    """Only from the command line, when the workspace does not exist."""


class FeatureSelectionResult(TypedDict):
    """The result of `Client.select_from_features`."""

    rows: list[int]
    """The indices of the selected rows, in selection order."""
    scores: list[float]
    """The strategy's score for each selected row."""
    strategy: str
    """The strategy that ran, which is never "auto"."""
    notes: list[str]
    """Warnings and remarks."""


class DetectionPickResult(TypedDict):
    """An image, a box or a region that `Client.select_from_detections` selected."""

    image: str
    """The image's name."""
    detection: int | None
    """The index of the query among the image's detections, or None for a whole image."""
    col: int
    """The left edge of the window to label, in the image's pixels."""
    row: int
    """The top edge of the window to label."""
    width: int
    """The width of the window to label."""
    height: int
    """The height of the window to label."""
    score: float
    """The strategy's score."""
    cost: int
    """The number of detections that the pick covers, and at least 1."""


class DetectionSelectionResult(TypedDict):
    """The result of `Client.select_from_detections`."""

    strategy: str
    """The strategy that ran, which is never "auto"."""
    picks: list[DetectionPickResult]
    """The picks in selection order."""
    notes: list[str]
    """Warnings and remarks."""


class TrainResult(TypedDict):
    """The result of `Client.train`."""

    model: str
    """The model's name."""
    version: int
    """The new version."""
    served: bool
    """Whether the version passed the validation gate and is now served."""
    validation_ap50: float | None
    """AP50 on the validation scenes, or None if they contain no objects."""
    label_revision: int
    """The ledger revision of the training labels."""
    tiles: int
    """The number of training tiles."""
    objects: int
    """The number of labelled objects in the training scenes."""
    steps: int
    """The number of optimizer steps."""
    recipe: str
    """The training recipe, "default" or "paper"."""
    seed: int
    """The random seed."""
    started_from: int | None
    """The version that initialized the weights, or None for the pretrained encoder."""
    device: str
    """The torch device type, such as "cpu" or "cuda"."""
    seconds: float
    """The wall-clock duration."""
    notes: list[str]
    """The decision of the validation gate, followed by warnings and remarks."""


class TrainSkippedResult(TypedDict):
    """The result of the `train` command when it ends without a new version to report."""

    trained: bool
    """Always False."""
    notes: list[str]
    """The reason."""


class CurvePointResult(TypedDict):
    """One point of the half-area precision-recall curve."""

    threshold: float
    """The probability threshold."""
    precision: float
    """The precision at the threshold."""
    recall: float
    """The recall at the threshold."""


class EvaluateResult(TypedDict):
    """The result of `Client.evaluate`. Classes without test objects are omitted."""

    model: str
    """The model's name."""
    version: int
    """The evaluated version."""
    scenes: int
    """The number of test scenes."""
    ap50: float
    """Average precision at a box IoU of 0.5, averaged over classes."""
    ap50_by_class: dict[str, float]
    """AP50 per class."""
    ap50_by_third: dict[str, float]
    """Mean AP50 of the "common", "middle" and "rare" classes. Empty with fewer than 3 classes."""
    thirds: dict[str, list[str]]
    """The classes in each third, by their object count in the test scenes."""
    precision_by_recall: dict[str, list[float]]
    """Per class, the precision at 51 evenly spaced recalls from 0 to 1."""
    objects: int
    """The number of ground-truth objects."""
    threshold: float
    """The version's probability or score threshold."""
    half_area_curve: NotRequired[list[CurvePointResult]]
    """Precision and recall at each threshold. Only for a segmentation model."""


class ModelVersionResult(TypedDict):
    """One version, as `Client.models` lists it.

    A trained version has the keys from `label_revision` to `device`, and an imported version has
    `imported_from`.
    """

    name: str
    """The model's name."""
    version: int
    """The 1-based version."""
    served: bool
    """Whether this is the model's served version."""
    task: str
    """A `Task` value."""
    backbone: str
    """The encoder architecture or the detector preset."""
    classes: list[str]
    """The classes in the order of the model's outputs."""
    created: str
    """The time of publication, in ISO 8601 format."""
    validation_ap50: float | None
    """AP50 on the validation scenes at training time, or None."""
    label_revision: NotRequired[int]
    """The ledger revision of the training labels."""
    tiles: NotRequired[int]
    """The number of training tiles."""
    objects: NotRequired[int]
    """The number of labelled objects in the training scenes."""
    steps: NotRequired[int]
    """The number of optimizer steps."""
    recipe: NotRequired[str]
    """The training recipe."""
    seed: NotRequired[int]
    """The random seed."""
    started_from: NotRequired[int | None]
    """The version that initialized the weights, or None for the pretrained encoder."""
    device: NotRequired[str]
    """The torch device type that trained the version."""
    imported_from: NotRequired[str]
    """The file name of the imported state dict."""


class ModelListResult(TypedDict):
    """The result of the `models` command."""

    models: list[ModelVersionResult]
    """The versions, ordered by name and version."""


class ImportModelResult(TypedDict):
    """The result of `Client.import_model`."""

    model: str
    """The model's name."""
    version: int
    """The new version, which is now served."""
    backbone: str
    """The encoder architecture that the state dict contains."""
    classes: list[str]
    """The classes in the order of the model's labels."""
    notes: list[str]
    """Warnings and remarks."""


class PromoteResult(TypedDict):
    """The result of `Client.promote` and `Client.rollback`."""

    model: str
    """The model's name."""
    version: int
    """The version that is now served."""


class BackupResult(TypedDict):
    """The result of the `backup` command."""

    folder: str
    """The directory of the backup, which is itself a workspace."""
    versions: int
    """The number of copied model versions."""
    notes: list[str]
    """Warnings and remarks."""


class PruneResult(TypedDict):
    """The result of the `prune` command."""

    versions: list[str]
    """The removed versions, each as NAME:VERSION."""
    cache_bytes: int
    """The size of the removed score cache shards."""


class StudyRunResult(TypedDict):
    """The state of one strategy and seed after one round. Counts are cumulative."""

    strategy: str
    """The strategy's name. Its second occurrence in a study has the suffix "-2", and so on."""
    seed: int
    """The 0-based seed."""
    round: int
    """The round index. Round 0 trains on the initial scenes only."""
    cost: int
    """The budget spent, in the study's `unit`, excluding the initial scenes."""
    queries: int
    """The number of labelled picks."""
    tiles: int
    """The number of tiles that were reviewed fully or in part, including the initial scenes."""
    objects: int
    """The number of labelled objects, including the initial scenes."""
    area: float
    """The reviewed fraction of the pixels outside the test scenes."""
    found: dict[str, float]
    """Per class, the labelled fraction of the objects outside the test scenes."""
    steps: int
    """The number of optimizer steps in this round."""
    ap50: float
    """AP50 on the test scenes."""
    ap50_by_class: dict[str, float]
    """As in `EvaluateResult`."""
    ap50_by_third: dict[str, float]
    """As in `EvaluateResult`."""
    precision_by_recall: dict[str, list[float]]
    """As in `EvaluateResult`."""


class IntervalResult(TypedDict):
    """A mean over seeds with its 95% confidence interval."""

    mean: float
    """The mean."""
    low: float | None
    """The lower bound, or None with one seed."""
    high: float | None
    """The upper bound, or None with one seed."""


class ComparisonResult(TypedDict):
    """The comparison of one strategy with the baseline."""

    strategy: str
    """The strategy's name."""
    gain: IntervalResult
    """The AP50 gain at equal cost, paired by seed and averaged over the rounds."""
    verdict: str
    """One of "ahead", "behind" and "no difference shown"."""
    share_of_labels: float | None
    """The fraction of the baseline's cost that reaches its final AP50, or None if undefined."""


class StudySummaryResult(TypedDict):
    """The statistical summary of a study."""

    baseline: str | None
    """The strategy that gains are relative to, or None if the only strategy is "unlimited"."""
    comparisons: list[ComparisonResult]
    """One comparison for each strategy except the baseline and "unlimited"."""
    notes: list[str]
    """Warnings about the study's statistical power."""


class StudyResult(StudySummaryResult):
    """The result of the `simulate` command."""

    task: str
    """A `Task` value."""
    unit: str
    """A `BudgetUnit` value."""
    design: dict[str, Any]
    """The fields of the study's `StudyConfig`."""
    runs: list[StudyRunResult]
    """The runs, ordered by seed, strategy and round."""


class DemoRoundResult(TypedDict):
    """The state of the demo after one round. Counts are cumulative."""

    round: int
    """The round index. Round 0 trains on the initial scene only."""
    picks: int
    """The number of labelled picks."""
    objects: int
    """The number of labelled objects."""
    ap50: float
    """AP50 on the test scenes."""
    ap50_by_third: dict[str, float]
    """As in `EvaluateResult`."""


class DemoResult(TypedDict):
    """The result of the `demo` command."""

    synthetic: bool
    """Always True: the scenes are generated."""
    task: str
    """A `Task` value."""
    rounds: list[DemoRoundResult]
    """The rounds in order."""
    notes: list[str]
    """Remarks about the demo's files."""
