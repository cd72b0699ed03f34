"""The report on a workspace, with one batch and one model."""

import io
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from matplotlib import colormaps
from PIL import Image

from skysift.report.charts import (
    Chart,
    Curve,
    open_axes,
    plot_bars,
    plot_learning_curves,
    plot_precision_recall,
    to_data_url,
)
from skysift.report.page import Page, Thumbnail
from skysift.results import (
    BatchResult,
    EvaluateResult,
    ModelVersionResult,
    PickResult,
    StatusResult,
)
from skysift_core.enums import PickKind

MAX_THUMBNAILS = 60

_THUMBNAIL_SIZE = 320
_MAX_SCENE_BARS = 20
_MAX_VECTOR_POINTS = 2000
# By `ProjectedTiles.kind` in the selection API.
_TILE_COLOURS = {"free": "#b8c0cc", "labelled": "#1f77b4", "picked": "#e8590c"}


@dataclass
class BatchReportData:
    """A batch, with the images of up to `MAX_THUMBNAILS` of its picks."""

    batch: BatchResult
    chips: dict[str, Image.Image] = field(default_factory=dict)
    """The downscaled chip per pick id."""
    uncertainty_maps: dict[str, np.ndarray] = field(default_factory=dict)
    """The uncertainty [height, width] over the chip, per pick id."""
    projected_tiles: dict[str, np.ndarray] = field(default_factory=dict)
    """The projected embeddings [tile_count, 2] of the "picked", "labelled" and "free" tiles."""

    def add_chip(self, pick_id: str, png: bytes) -> None:
        """Store a chip at thumbnail size, so that full-size chips do not accumulate in memory."""
        image = Image.open(io.BytesIO(png))
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        self.chips[pick_id] = image


@dataclass
class ModelReportData:
    """The versions of all models, and the test metrics of the reported version."""

    versions: list[ModelVersionResult]
    evaluation: EvaluateResult


@dataclass
class WorkspaceReportData:
    """The content of a workspace's report. `notes` explains the sections that are missing."""

    status: StatusResult
    batch: BatchReportData | None = None
    model: ModelReportData | None = None
    notes: list[str] = field(default_factory=list)


def build_workspace_page(data: WorkspaceReportData) -> Page:
    """Build the page with the workspace's counts, the batch's picks and the model's metrics."""
    status = data.status
    class_counts = Counter(status["objects"])
    summary = {
        "scenes": f"{status['scenes']:,}",
        "tiles": f"{status['tiles']:,}",
        "reviewed tiles": f"{status['reviewed_tiles']:,}",
        "pending": f"{status['pending']:,}",
        "labelled objects": f"{class_counts.total():,}",
    }
    page = Page("Skysift report", summary, notes=data.notes)
    if data.batch:
        _add_batch_section(page, data.batch)
    if class_counts:
        series = {"": dict(class_counts.most_common())}
        page.charts.append(plot_bars(Chart("Labelled objects"), "objects", series))
    if data.model:
        _add_model_section(page, data.model)
    return page


def _add_batch_section(page: Page, data: BatchReportData) -> None:
    batch = data.batch
    page.charts.append(_plot_pick_locations(batch["picks"]))
    if data.projected_tiles:
        page.charts.append(_plot_embedding_space(data.projected_tiles))

    max_uncertainty = max((values.max() for values in data.uncertainty_maps.values()), default=0)
    has_heat_maps = False
    for pick in batch["picks"]:
        if pick["id"] not in data.chips:
            continue
        image = data.chips[pick["id"]]
        uncertainty = data.uncertainty_maps.get(pick["id"])
        # A box or a region is explained by its outline, so only tiles get a heat map.
        if uncertainty is not None and max_uncertainty and pick["kind"] == PickKind.TILE:
            image = _overlay_heat_map(image, uncertainty / max_uncertainty)
            has_heat_maps = True
        page.thumbnails.append(Thumbnail(pick, _to_jpeg_url(image)))

    model_suffix = f" with {batch['model']}" if batch["model"] else ""
    page.thumbnails_caption = (
        f"{len(page.thumbnails)} of {batch['size']:,}, "
        f"selected by {batch['strategy']}{model_suffix}. "
        "The yellow frame is the area to label, and cyan outlines are labelled objects."
    )
    if has_heat_maps:
        page.thumbnails_caption += " Red to white shows increasing model uncertainty."


def _overlay_heat_map(image: Image.Image, values: np.ndarray) -> Image.Image:
    """Return a copy of `image` under a heat map of `values` [height, width], from 0 to 1."""
    rgba = colormaps["hot"](0.3 + 0.7 * values, alpha=0.85 * np.sqrt(values), bytes=True)
    overlay = Image.fromarray(np.asarray(rgba)).resize(image.size)
    composite = image.copy()
    composite.paste(overlay, mask=overlay)
    return composite


def _to_jpeg_url(image: Image.Image) -> str:
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85, subsampling=0)
    return to_data_url(jpeg.getvalue(), "image/jpeg")


def _plot_pick_locations(picks: list[PickResult]) -> Chart:
    chart = Chart("Pick locations")
    if not all(pick["georeferenced"] for pick in picks):
        chart.caption = "Counted by scene, since not all scenes are georeferenced."
        pick_counts = Counter(pick["scene"] for pick in picks)
        return plot_bars(chart, "picks", {"": dict(pick_counts.most_common(_MAX_SCENE_BARS))})
    longitudes, latitudes = np.array([pick["corners"][0] for pick in picks]).T
    with open_axes(chart, "longitude", "latitude") as axes:
        axes.scatter(
            longitudes,
            latitudes,
            s=16,
            c=_TILE_COLOURS["picked"],
            rasterized=len(picks) > _MAX_VECTOR_POINTS,
        )
        # A degree of longitude shrinks with the cosine of the latitude.
        axes.set_aspect(1 / max(0.1, np.cos(np.radians(latitudes.mean()))), "datalim")
        axes.ticklabel_format(useOffset=False)
        axes.locator_params(nbins=5)
    return chart


def _plot_embedding_space(projected_tiles: dict[str, np.ndarray]) -> Chart:
    chart = Chart("Embedding space", "A sample of tiles, on the first two principal components.")
    with open_axes(chart) as axes:
        for kind, points in projected_tiles.items():
            if len(points):
                x, y = points.T
                marker_area = 24 if kind == "picked" else 10
                axes.scatter(x, y, s=marker_area, c=_TILE_COLOURS[kind], label=kind)
        axes.set(xticks=[], yticks=[])
    return chart


def _add_model_section(page: Page, data: ModelReportData) -> None:
    evaluation = data.evaluation
    name = evaluation["model"]
    page.summary[f"test AP50 of {name}:{evaluation['version']}"] = f"{evaluation['ap50']:.3f}"
    precision_curves = {
        class_name: Curve(np.linspace(0, 1, len(precisions)), np.array(precisions))
        for class_name, precisions in evaluation["precision_by_recall"].items()
    }
    chart = Chart("Precision and recall", "On the test scenes.")
    page.charts.append(plot_precision_recall(chart, precision_curves))

    points = [
        (version.get("objects", 0), version["validation_ap50"])
        for version in data.versions
        if version["name"] == name and version["validation_ap50"] is not None
    ]
    if len(points) > 1:
        object_counts, ap50 = np.array(points).T
        chart = Chart("Learning curve", "Each version, on the validation scenes at training time.")
        curves = {name: Curve(object_counts, ap50)}
        page.charts.append(
            plot_learning_curves(chart, "objects labelled", "validation AP50", curves)
        )
