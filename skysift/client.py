"""The Python API. Each method returns the data that its command prints as JSON.

This module documents the keywords and delegates the work. Modules that are slow to load (torch,
pyogrio, matplotlib) are imported inside the methods that need them.
"""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from skysift import model_versions, request_streams
from skysift.connection import Connection
from skysift.formats.readers.label_file import LabelOptions
from skysift.formats.writers.batch_directory import resolve_batch_id
from skysift.message_conversion import to_detection_selection_result, to_result, to_scene_result
from skysift.results import (
    AddResult,
    BatchResult,
    DetectionSelectionResult,
    EvaluateResult,
    ExportResult,
    FeatureSelectionResult,
    ImportModelResult,
    ImportResult,
    ModelVersionResult,
    PredictResult,
    PromoteResult,
    ReleaseResult,
    RelocateResult,
    ReportResult,
    SceneResult,
    StatusResult,
    TrainResult,
)
from skysift.workspace import DEFAULT_WORKSPACE, Workspace
from skysift_core.enums import BudgetUnit, Split, Task
from skysift_core.errors import (
    InvalidOptionError,
    ModelRepositoryUnavailableError,
    NoScenesError,
)
from skysift_core.imagery.storage import to_absolute_path
from skysift_core.models.model_repository import ModelRepository
from skysift_core.rpc.messages import build_message, encode_split
from skysift_core.rpc.security import NO_CLIENT_SECURITY, ClientSecurity
from skysift_core.rpc.snapshot_stream import read_scene, read_snapshot
from skysift_core.runtime.progress import ProgressCallback, ignore_progress
from skysift_core.snapshot import Snapshot
from skysift_core.v1 import selection_pb2 as pb
from trainer.options import ImportOptions, TrainingOptions

type PathLike = str | os.PathLike[str]

DMAL_TILE_COUNT = 1000
"""The number of unlabelled tiles that are sampled for D-MAL training."""


class Client:
    """A workspace, opened in this process or through a running selection service.

    The first call connects to `server`, or starts the embedded services and creates the workspace.
    Use the client in a `with` block, or call `close`.

    Expected failures raise a subclass of `SkysiftError` from `skysift.errors`. Each method lists
    the most common ones. Any method can also raise `InvalidArgumentError` for an invalid value, and
    `UnavailableError` if a service cannot be reached.

    Args:
        workspace: The workspace directory. Ignored with `server`.
        server: The address of a selection service, as HOST:PORT.
        models: The root of the model repository. The default is the workspace's, or with `server`
            the directory that its inference service serves.
        progress: Called with a stage name, the completed count and the total count (0 if unknown).
        tls_ca: A PEM file of the authority to trust, or "system". Setting it turns TLS on. This
            keyword and the following ones apply only with `server`, and the paths default to the
            variables SKYSIFT_TLS_CA, SKYSIFT_TLS_CERT, SKYSIFT_TLS_KEY and SKYSIFT_TOKEN_FILE.
        tls_cert: The client's PEM certificate, for mutual TLS.
        tls_key: The private key of `tls_cert`.
        token_file: A file that contains the service's bearer token.
        insecure: Allow sending credentials to another machine without TLS.
    """

    def __init__(
        self,
        workspace: PathLike = DEFAULT_WORKSPACE,
        *,
        server: str | None = None,
        models: PathLike | None = None,
        progress: ProgressCallback = ignore_progress,
        tls_ca: PathLike | None = None,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
        token_file: PathLike | None = None,
        insecure: bool = False,
    ) -> None:
        self.progress = progress
        local_workspace = Workspace(Path(workspace).absolute())
        self._models_directory = Path(models) if models else None
        if server:
            security = ClientSecurity.from_environment(
                tls_ca=_to_optional_str(tls_ca),
                tls_cert=_to_optional_str(tls_cert),
                tls_key=_to_optional_str(tls_key),
                token_file=_to_optional_str(token_file),
                insecure=insecure,
            )
        else:
            security = NO_CLIENT_SECURITY
            self._models_directory = self._models_directory or local_workspace.models
        self._connection = Connection(local_workspace, server, self._models_directory, security)

    def close(self) -> None:
        """Close the connection, and stop the embedded services."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(
        self,
        paths: PathLike | Sequence[PathLike],
        labels: PathLike | None = None,
        *,
        split: Split | str | None = None,
        tile_size: int | None = None,
        scale: float | None = None,
        gsd: float | None = None,
        classes: Sequence[str] = (),
        bands: Sequence[int] = (),
        scene_crs: str | None = None,
        scene_gsd: float | None = None,
        accept_changed: bool = False,
        dry_run: bool = False,
        format: str | None = None,
        crs: str | None = None,
        layer: str | None = None,
        class_property: str = "class",
        default_class: str | None = None,
        class_names: PathLike | Sequence[str] = (),
        new_classes: Sequence[str] | bool = (),
        skip_invalid: bool = False,
    ) -> AddResult:
        """Register scenes, optionally with their labels, in one transaction.

        The files are not copied. `tile_size`, `scale` and `gsd` belong to the workspace, and the
        first call fixes them.

        Args:
            paths: Scene files, directories of scenes, or S3 URLs.
            labels: A label file or directory. The scenes that it covers become fully reviewed.
            split: "pool", "validation" or "test". By default, new scenes join the pool and
                registered scenes keep their split.
            tile_size: The tile size in pixels after scaling. The default is 512.
            scale: The resampling factor: 0.25 is a quarter of the resolution. The default is 1.
            gsd: Instead of `scale`, the resolution in metres per pixel to resample all scenes to.
            classes: The workspace's classes. The default is those of the first labels.
            bands: The 1-based bands to read. The default is the last choice for files with the
                same band count, or else all bands.
            scene_crs: The CRS of scenes that have a transform, as from a world file, but no CRS.
            scene_gsd: The resolution in metres per pixel of scenes that are not georeferenced.
            accept_changed: Accept the new content of changed scenes that have labels or picks.
            dry_run: Return the result without storing anything.
            format: The format of `labels`. By default it is detected from the content.
            crs: The CRS of a vector file that does not declare one: "EPSG:N", WKT, or "scene" for
                the CRS of the scenes. The default is longitude and latitude.
            layer: The layer to read from a GeoPackage that has several.
            class_property: The feature property that contains the class name.
            default_class: The class of objects that have no class, or only an unnamed class id.
            class_names: The names of numbered classes in order, or a file that lists them.
            new_classes: The classes that `labels` may add to the workspace, or True for any.
            skip_invalid: Omit and count invalid labels instead of rejecting the file.

        Returns:
            The counts of scenes, tiles and objects.

        Raises:
            InvalidPathError: A path does not exist.
            UnreadableSceneError: A scene cannot be opened.
            IncompatibleSceneError: A scene's bands or data type differ from the workspace's.
            SettingsConflictError: `tile_size`, `scale` or `gsd` differs from the workspace's.
            SceneChangedError: A scene with labels or picks changed, without `accept_changed`.
            MalformedFileError: `labels` cannot be parsed.
            UnknownClassError: `labels` has a new class that `new_classes` does not allow.
        """
        from skysift.label_upload import add_scenes

        header = build_message(
            pb.AddScenesRequest,
            split=None if split is None else encode_split(_parse_enum(Split, "split", split)),
            tile_size=tile_size,
            scale=scale,
            gsd=gsd,
            classes=[classes] if isinstance(classes, str) else classes,
            scene_options=build_message(pb.SceneOptions, bands=bands, crs=scene_crs, gsd=scene_gsd),
            accept_changed=accept_changed,
            dry_run=dry_run,
        )
        label_options = LabelOptions(
            format=format,
            crs=crs,
            layer=layer,
            class_property=class_property,
            default_class=default_class,
            class_names=class_names,
            new_classes=new_classes,
            skip_invalid=skip_invalid,
        )
        label_path = None if labels is None else Path(labels)
        self.progress("adding scenes", 0, 0)
        return add_scenes(
            self._connection, header, _to_absolute_paths(paths), label_path, label_options
        )

    def scenes(self) -> list[SceneResult]:
        """Return all registered scenes."""
        return [to_scene_result(scene) for scene in self._connection.iter_scenes()]

    def relocate(self, old: PathLike, new: PathLike) -> RelocateResult:
        """Update the paths of scenes that were moved or copied, in one transaction.

        Args:
            old: The directory that contained the scenes. It need not exist any more.
            new: The directory that now contains them, with the same relative paths.

        Returns:
            The number of relocated scenes.
        """
        request = build_message(
            pb.RelocateScenesRequest,
            old_folder=to_absolute_path(old),
            new_folder=to_absolute_path(new),
        )
        with self._connection.open_stub() as stub:
            return to_result(RelocateResult, stub.RelocateScenes(request))

    def select(
        self,
        budget: int,
        out: PathLike | None = None,
        *,
        strategy: str = "auto",
        model: str | None = None,
        seed: int = 0,
        preselect: float | None = None,
        unit: BudgetUnit | str | None = None,
        beta: float | None = None,
        gamma: float | None = None,
        aoi: PathLike | None = None,
        aoi_crs: str | None = None,
        layer: str | None = None,
        format: str = "geojson",
        chips: bool = True,
        chip_bands: Sequence[int] = (),
        prefill: bool = True,
        image_url: str | None = None,
    ) -> BatchResult:
        """Select a batch from the pool. Its picks stay pending until they are labelled or released.

        Args:
            budget: The amount to select, in `unit`.
            out: The batch directory to write. A repeated call with the same directory resumes or
                returns the same batch. Without it, each call selects a new batch and writes no
                files, so the keywords from `format` on have no effect.
            strategy: A strategy name, or "auto" for the best one that the model supports.
            model: NAME or NAME:VERSION. Required only if there are several models.
            seed: The seed for sampling and for breaking ties.
            preselect: The fraction of the pool that pre-selection keeps. The default is 0.05, and
                1 disables pre-selection.
            unit: "tiles" or "objects". The default is objects with a detector, and otherwise tiles.
            beta: How far a region searches for neighbours, in box sizes. The default is 3.
            gamma: A region accepts a neighbour whose mean similarity to it is below this value.
                The default is 0.5.
            aoi: A vector file of polygons. Only tiles that overlap them, and objects centred in
                them, are selected.
            aoi_crs: The CRS of `aoi`, if the file does not declare one.
            layer: The layer of `aoi`, if it is a GeoPackage with several.
            format: "geojson", "qgis", "cvat" or "label-studio".
            chips: Write a PNG image of each pick. All formats except "geojson" require it.
            chip_bands: Three 1-based bands to show as red, green and blue, or one to show as grey.
            prefill: Include the model's predictions in the labelling tool's files.
            image_url: The URL from which Label Studio loads the directory of chips.

        Returns:
            The batch with its picks in selection order, and with `out` the paths of its files.

        Raises:
            NoScenesError: The workspace has no scenes.
            PoolExhaustedError: No selectable tile remains.
            UnknownStrategyError: There is no strategy of that name.
            AmbiguousModelError: There are several models, and `model` is not set.
            RequestMismatchError: `out` contains a batch that was selected with other arguments.
        """
        from skysift.batch_export import BatchExporter, BatchExportOptions, read_aoi

        arguments = {
            "budget": budget,
            "strategy": strategy,
            "model": model,
            "seed": seed,
            "preselect": preselect,
            "unit": unit,
            "beta": beta,
            "gamma": gamma,
        }
        export_options = BatchExportOptions(
            format=format, chips=chips, chip_bands=chip_bands, prefill=prefill, image_url=image_url
        )
        aoi_messages = [] if aoi is None else read_aoi(Path(aoi), aoi_crs, layer)
        exporter = BatchExporter(self._connection, self.progress)
        if out is None:
            return exporter.select_batch(arguments, aoi_messages)
        return exporter.export_batch(arguments, aoi_messages, Path(out), export_options)

    def batch(self, batch: PathLike) -> BatchResult:
        """Return a batch with the current status of its picks.

        Args:
            batch: A batch directory or a batch id.

        Raises:
            BatchNotFoundError: The workspace has no such batch.
        """
        return self._connection.get_batch(resolve_batch_id(batch))

    def chips(
        self, batch: PathLike, picks: Sequence[str] = (), bands: Sequence[int] = ()
    ) -> Iterator[tuple[str, bytes]]:
        """Render the picks of a batch at full resolution.

        Args:
            batch: A batch directory or a batch id.
            picks: The ids of the picks to render. The default is all.
            bands: Three 1-based bands to show as red, green and blue, or one to show as grey.

        Returns:
            An iterator of pick ids and PNG images.

        Raises:
            BatchNotFoundError: The workspace has no such batch.
            UnreadableSceneError: Some chips cannot be rendered. The others are yielded first.
        """
        return self._connection.iter_chips(resolve_batch_id(batch), picks, bands)

    def release(self, batch: PathLike) -> ReleaseResult:
        """Return a batch's pending and skipped picks to the pool.

        Args:
            batch: A batch directory or a batch id.

        Returns:
            The number of released picks.

        Raises:
            BatchNotFoundError: The workspace has no such batch.
        """
        request = pb.ReleaseBatchRequest(id=resolve_batch_id(batch))
        with self._connection.open_stub() as stub:
            return to_result(ReleaseResult, stub.ReleaseBatch(request))

    def import_labels(
        self,
        file: PathLike,
        batch: PathLike | None = None,
        *,
        all_reviewed: bool = False,
        replace: bool = False,
        dry_run: bool = False,
        format: str | None = None,
        crs: str | None = None,
        layer: str | None = None,
        class_property: str = "class",
        default_class: str | None = None,
        class_names: PathLike | Sequence[str] = (),
        new_classes: Sequence[str] | bool = (),
        skip_invalid: bool = False,
    ) -> ImportResult:
        """Import labels and pick statuses, in one transaction.

        Args:
            file: A label file or directory, or a batch directory that was edited in place.
            batch: The directory or id of the labelled batch. Without it, the labels may belong to
                the picks of any batch.
            all_reviewed: Mark the batch's pending picks as done, so that their unlabelled area
                trains as background. Skipped picks stay skipped.
            replace: Withdraw the batch's previously imported objects that `file` lacks.
            dry_run: Return the result without storing anything.
            format: The format of `file`. By default it is detected from the content.
            crs: As in `add`.
            layer: As in `add`.
            class_property: As in `add`.
            default_class: As in `add`.
            class_names: As in `add`.
            new_classes: As in `add`.
            skip_invalid: As in `add`.

        Returns:
            The counts of objects, and of picks per status.

        Raises:
            BatchNotFoundError: The workspace has no such batch.
            MalformedFileError: `file` cannot be parsed.
            InvalidLabelError: A label is invalid, without `skip_invalid`.
            UnknownClassError: `file` has a new class that `new_classes` does not allow.
            UnmatchedLabelsError: Labels match no scene or pick.
            EmptyImportError: `file` has no objects and marks no pick as done or skipped.
        """
        from skysift.label_upload import import_labels

        header = pb.SubmitLabelsRequest(all_reviewed=all_reviewed, replace=replace, dry_run=dry_run)
        label_options = LabelOptions(
            format=format,
            crs=crs,
            layer=layer,
            class_property=class_property,
            default_class=default_class,
            class_names=class_names,
            new_classes=new_classes,
            skip_invalid=skip_invalid,
        )
        self.progress("importing", 0, 0)
        return import_labels(self._connection, header, Path(file), batch, label_options)

    def export(self, out: PathLike, *, overwrite: bool = False) -> ExportResult:
        """Write all labels and reviewed areas to one file.

        Args:
            out: A COCO file (.json) or a GeoPackage (.gpkg).
            overwrite: Replace `out` if it exists.

        Returns:
            The counts of exported scenes and objects.

        Raises:
            OutputExistsError: `out` exists, without `overwrite`.
        """
        from skysift.formats.writers.export import EXPORT_SUFFIXES, write_export
        from skysift.formats.writers.vectors import require_new_file

        require_new_file(Path(out), EXPORT_SUFFIXES, overwrite)
        self.progress("exporting", 0, 0)
        snapshot = self.snapshot()
        write_export(Path(out), snapshot)
        class_counts = Counter(
            scene_object.class_name for scene in snapshot.scenes for scene_object in scene.objects
        )
        return ExportResult(
            file=str(out),
            scenes=len(snapshot.scenes),
            objects=class_counts.total(),
            objects_by_class=dict(class_counts),
        )

    def predict(
        self,
        paths: PathLike | Sequence[PathLike],
        out: PathLike,
        *,
        model: str | None = None,
        threshold: float | None = None,
        probability: bool = False,
        uncertainty: bool = False,
        bands: Sequence[int] = (),
        scene_crs: str | None = None,
        scene_gsd: float | None = None,
        overwrite: bool = False,
    ) -> PredictResult:
        """Run a model on whole scenes, and write the predicted objects to a vector file.

        Args:
            paths: Scene files, directories of scenes, or S3 URLs. They need not be registered.
            out: A GeoPackage (.gpkg) or a GeoJSON file (.geojson).
            model: NAME or NAME:VERSION. Required only if there are several models.
            threshold: The minimum probability or score of an object. The default is the version's.
            probability: Also write each scene's class probabilities as a Cloud Optimized GeoTIFF,
                in the directory STEM-maps beside `out`.
            uncertainty: Also write each scene's uncertainty, in the same way.
            bands: As in `add`.
            scene_crs: As in `add`.
            scene_gsd: As in `add`.
            overwrite: Replace `out` if it exists.

        Returns:
            The counts of predicted objects, and the paths of the files.

        Raises:
            OutputExistsError: `out` exists, without `overwrite`.
            NoTrainedModelError: No trained model is served.
            UnreadableSceneError: No scene can be read.
        """
        from skysift.formats.writers.predictions import write_predictions
        from skysift.formats.writers.vectors import (
            GEOJSON_SUFFIXES,
            GEOPACKAGE_SUFFIXES,
            require_new_file,
        )

        map_flags = {"probability": probability, "uncertainty": uncertainty}
        request = build_message(
            pb.StreamPredictionsRequest,
            paths=_to_absolute_paths(paths),
            model=model,
            threshold=threshold,
            scene_options=build_message(pb.SceneOptions, bands=bands, crs=scene_crs, gsd=scene_gsd),
            **map_flags,
        )
        require_new_file(Path(out), GEOPACKAGE_SUFFIXES + GEOJSON_SUFFIXES, overwrite)
        map_names = [name for name, is_requested in map_flags.items() if is_requested]
        with self._connection.open_stub() as stub:
            responses = stub.StreamPredictions(request)
            try:
                return write_predictions(responses, Path(out), map_names, self.progress)
            finally:
                responses.cancel()

    def report(
        self, out: PathLike, batch: PathLike | None = None, model: str | None = None
    ) -> ReportResult:
        """Write a self-contained HTML report on the workspace, one batch and one model.

        Args:
            out: The HTML file. An existing report is replaced.
            batch: A batch directory or a batch id. The default is the latest batch.
            model: NAME or NAME:VERSION, to evaluate on the test scenes. Required only if there are
                several models.

        Returns:
            The path of the file, and a note for each section that is unavailable.

        Raises:
            OutputExistsError: `out` exists and is not a Skysift report.
            BatchNotFoundError: The workspace has no such batch.
        """
        from skysift.report.workspace import build_workspace_page
        from skysift.report_data import collect_report_data

        self.progress("writing the report", 0, 0)
        data = collect_report_data(
            self._connection,
            batch_id=resolve_batch_id(batch) if batch else "",
            list_versions=self.models,
            evaluate_model=partial(self.evaluate, model),
        )
        return build_workspace_page(data).write(Path(out))

    def status(self) -> StatusResult:
        """Return the workspace's settings, counts, served models and open batches."""
        return self._connection.get_status()

    def snapshot(self, unlabelled_tiles: int = 0, seed: int = 0) -> Snapshot:
        """Return all labelled scenes with their reviewed areas and objects, at one revision.

        Args:
            unlabelled_tiles: The maximum number of selectable pool tiles to sample, up to 100,000.
            seed: The seed of that sample.

        Returns:
            A `Snapshot`, whose objects are shapely geometries in their scene's native pixels.
        """
        request = build_message(
            pb.StreamSnapshotRequest, unlabelled_tiles=unlabelled_tiles, seed=seed
        )
        with self._connection.open_stub() as stub:
            return read_snapshot(stub.StreamSnapshot(request))

    def select_from_features(
        self,
        budget: int,
        embeddings: ArrayLike | None = None,
        uncertainties: ArrayLike | None = None,
        labelled: ArrayLike | None = None,
        *,
        strategy: str = "auto",
        seed: int = 0,
    ) -> FeatureSelectionResult:
        """Select rows from precomputed embeddings or uncertainties. Nothing is stored.

        Args:
            budget: The number of rows to select.
            embeddings: The candidates' embeddings [row_count, dimension]. All arrays are sent as
                float32.
            uncertainties: The candidates' uncertainties [row_count].
            labelled: The embeddings [labelled_count, dimension] of what is already labelled.
            strategy: A tile strategy, or "auto" for the best one that the arrays support.
            seed: The seed for sampling and for breaking ties.

        Returns:
            The indices and scores of the selected rows, in selection order.

        Raises:
            InvalidTensorError: An array has an invalid shape or a value that is not finite.
            UnknownStrategyError: There is no strategy of that name.
        """
        header = build_message(
            pb.SelectFromFeaturesRequest, budget=budget, strategy=strategy, seed=seed
        )
        messages = request_streams.build_feature_messages(
            header, embeddings, uncertainties, labelled
        )
        with self._connection.open_stub() as stub:
            return to_result(FeatureSelectionResult, stub.SelectFromFeatures(messages))

    def select_from_detections(
        self,
        budget: int,
        images: Iterable[Mapping[str, Any]],
        *,
        strategy: str = "auto",
        seed: int = 0,
        beta: float | None = None,
        gamma: float | None = None,
    ) -> DetectionSelectionResult:
        """Select images, boxes or regions from precomputed detections. Nothing is stored.

        Args:
            budget: The number of detections that the picks should cover.
            images: One mapping per image, consumed lazily. Each has "width", "height" and "boxes"
                [detection_count, 4] as left, top, right and bottom in pixels. It may have "name",
                and needs those of these arrays that the strategy uses: "scores", "disagreement"
                and "labeledness" [detection_count], "class_probabilities" [detection_count,
                class_count] and "features" [detection_count, dimension].
            strategy: A detection strategy such as "real-entropy", or "auto" for the best one that
                the arrays support.
            seed: The seed for sampling and for breaking ties.
            beta: As in `select`.
            gamma: As in `select`.

        Returns:
            The picks in selection order.

        Raises:
            InvalidTensorError: An image has an unknown key, lacks a key, or has an invalid array.
            UnknownStrategyError: There is no strategy of that name.
        """
        header = build_message(
            pb.SelectFromDetectionsRequest,
            budget=budget,
            strategy=strategy,
            seed=seed,
            beta=beta,
            gamma=gamma,
        )
        with (
            request_streams.DetectionStream(header, images) as stream,
            self._connection.open_stub() as stub,
        ):
            response = stub.SelectFromDetections(iter(stream))
        return to_detection_selection_result(response, stream.image_names)

    def train(
        self,
        task: Task | str = Task.SEGMENT,
        *,
        name: str | None = None,
        backbone: str | None = None,
        recipe: str = "default",
        max_minutes: float | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        from_scratch: bool = False,
        dmal: bool = False,
    ) -> TrainResult:
        """Train on the pool's labels in this process, and publish a new version.

        The version is served unless its validation AP50 is worse than the served version's.

        Args:
            task: "segment" for a U-Net, or "detect" for a Faster R-CNN.
            name: The model's name. The default is the name of the task.
            backbone: "resnet18", "resnet50", or for a detector "slim". The default is the served
                version's, or else the best for the task and the device.
            recipe: "default", or "paper" for the settings of the published method.
            max_minutes: The time limit for the whole call, including validation.
            max_steps: The limit on optimizer steps. Without either limit, the number of steps
                depends on the amount of labels.
            seed: The seed for initialization, sampling and augmentation.
            from_scratch: Start from the pretrained encoder instead of the served version.
            dmal: Also train a detector by minimax entropy on unlabelled tiles, with the
                labeledness head that the "dmal" strategies require.

        Returns:
            The new version, whether it is served, and its training statistics.

        Raises:
            InsufficientLabelsError: The pool has no labelled objects.
            IncompatibleModelError: The model `name` has another task or was trained on other
                imagery.
            LockHeldError: Another process is training the same model.
            ModelRepositoryUnavailableError: The model repository is not on this machine.
        """
        start_time = time.monotonic()
        options = TrainingOptions(
            task=_parse_enum(Task, "task", task),
            name=name,
            backbone=backbone,
            recipe=recipe,
            max_minutes=max_minutes,
            max_steps=max_steps,
            seed=seed,
            from_scratch=from_scratch,
            dmal=dmal,
        )
        snapshot = self.snapshot(DMAL_TILE_COUNT if dmal else 0, seed)
        repository = self._repository
        self.progress("starting", 0, 0)
        # torch takes seconds to load, so everything that can fail quickly comes first.
        from trainer import job

        result = job.train_model(snapshot, repository, options, start_time, self.progress)
        return cast(TrainResult, result)

    def count_new_labels(self, model: str) -> int:
        """Count the pool's picks and scenes that were labelled after a model's latest version.

        Args:
            model: The model's name. Its latest version need not be served. If it has no version,
                all labelled picks and scenes count.
        """
        self._repository.recover_promotion(model)
        versions = [version for version in self.models() if version["name"] == model]
        label_revision = versions[-1].get("label_revision", 0) if versions else 0
        return self._connection.get_status(since_revision=label_revision)["new_answers"]

    def evaluate(self, model: str | None = None) -> EvaluateResult:
        """Evaluate a model version on the test scenes, in this process.

        Args:
            model: NAME for the served version, or NAME:VERSION. Required only if there are several
                models.

        Returns:
            AP50 overall and per class, and the precision-recall curves.

        Raises:
            NoTestScenesError: There are no test scenes with objects.
            ModelNotFoundError: There is no such model or version.
            IncompatibleModelError: The model's classes or imagery differ from the workspace's.
        """
        snapshot = self.snapshot()
        name, version = self._repository.resolve_reference(model)
        from trainer import job

        result = job.evaluate_on_test(snapshot, self._repository, name, version, self.progress)
        return cast(EvaluateResult, result)

    def models(self) -> list[ModelVersionResult]:
        """Return all versions of all models, ordered by name and version."""
        return model_versions.list_versions(self._repository)

    def import_model(
        self,
        file: PathLike,
        *,
        name: str = "detect",
        classes: Sequence[str] = (),
        min_size: int = 800,
        anchor_sizes: Sequence[float] = (32, 64, 128, 256, 512),
        aspect_ratios: Sequence[float] = (0.5, 1, 2),
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
    ) -> ImportModelResult:
        """Publish a torchvision Faster R-CNN as a new version, and serve it.

        A state dict does not record the model's settings. The defaults are torchvision's.

        Args:
            file: The state dict.
            name: The model's name.
            classes: The class names in the order of the model's labels, from label 1.
            min_size: The size in pixels to which the model resizes a tile.
            anchor_sizes: The anchor sizes in pixels, level by level.
            aspect_ratios: The anchors' aspect ratios.
            mean: The mean of each band, in the scenes' pixel values. The default is ImageNet's,
                which requires 8-bit RGB scenes.
            std: The standard deviation of each band, in the same way.

        Returns:
            The new version, with its backbone and classes.

        Raises:
            NoScenesError: The workspace has no scenes to take the bands and the tile size from.
            InvalidArgumentError: The state dict does not match the settings or the scenes.
        """
        options = ImportOptions(
            name=name,
            classes=classes,
            min_size=min_size,
            anchor_sizes=anchor_sizes,
            aspect_ratios=aspect_ratios,
            mean=mean,
            std=std,
        )
        scene = self._connection.get_first_scene()
        if scene is None:
            raise NoScenesError(
                "an imported model takes its bands and tile size from the workspace, "
                "which has no scenes; add scenes first"
            )
        self.progress("importing the model", 0, 0)
        from trainer.detection.torchvision_import import import_detector

        result = import_detector(
            Path(file), options, self._repository, read_scene(scene), self.status()
        )
        return cast(ImportModelResult, result)

    def promote(self, model: str) -> PromoteResult:
        """Serve a specific version.

        Args:
            model: NAME:VERSION, or VERSION alone if there is one model.

        Returns:
            The version that is now served.

        Raises:
            ModelNotFoundError: There is no such model or version.
        """
        return model_versions.promote_version(self._repository, model)

    def rollback(self, model: str | None = None) -> PromoteResult:
        """Serve the version that was served before the current one.

        Args:
            model: The model's name. Required only if there are several models.

        Returns:
            The version that is now served.

        Raises:
            NoPreviousVersionError: No version was served before the current one.
        """
        return model_versions.roll_back_model(self._repository, model)

    @cached_property
    def _repository(self) -> ModelRepository:
        if self._models_directory:
            return ModelRepository(self._models_directory)
        status = self.status()
        served_directory = status["model_repository"]
        if served_directory and Path(served_directory).is_dir():
            return ModelRepository(Path(served_directory))
        reason = status["inference_error"] or "the served model repository is not on this machine"
        raise ModelRepositoryUnavailableError(f"{reason}; set `models` to the repository's path")


def _parse_enum[Member: StrEnum](enum_type: type[Member], keyword: str, value: str) -> Member:
    """Return the member for `value`, or raise `InvalidArgumentError` that names `keyword`."""
    try:
        return enum_type(value)
    except ValueError:
        raise InvalidOptionError(
            f"`{keyword}` is {value!r}; choose from {', '.join(enum_type)}"
        ) from None


def _to_absolute_paths(paths: PathLike | Sequence[PathLike]) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [to_absolute_path(paths)]
    return [to_absolute_path(path) for path in paths]


def _to_optional_str(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)
