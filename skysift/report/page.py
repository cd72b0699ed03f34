"""The HTML page of a report. It loads no external resources and runs no scripts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from skysift.report.charts import Chart
from skysift.results import PickResult, ReportResult
from skysift_core.errors import OutputExistsError
from skysift_core.runtime.atomic_write import write_atomically

# The generator tag near the start of page.html identifies a file that may be overwritten.
_GENERATOR_TAG = b'content="Skysift"'
_GENERATOR_TAG_SEARCH_BYTES = 500


class Thumbnail(NamedTuple):
    """A pick and a small image of its chip."""

    pick: PickResult
    data_url: str


@dataclass
class Page:
    """The content of the template page.html. Empty sections are omitted."""

    title: str
    summary: dict[str, str]
    """The headline values, by their labels."""
    charts: list[Chart] = field(default_factory=list)
    table: list[list[str]] = field(default_factory=list)
    """Rows of cells. The first row is the header."""
    thumbnails: list[Thumbnail] = field(default_factory=list)
    thumbnails_caption: str = ""
    notes: list[str] = field(default_factory=list)

    def write(self, path: Path) -> ReportResult:
        """Render the page to `path` atomically.

        Raises:
            OutputExistsError: `path` exists and is not a Skysift report.
        """
        if path.exists() and _GENERATOR_TAG not in path.read_bytes()[:_GENERATOR_TAG_SEARCH_BYTES]:
            raise OutputExistsError(
                f"{path} exists and is not a Skysift report; set `out` to another file"
            )
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("skysift.report", "."), autoescape=True
        )
        html = environment.get_template("page.html").render(page=self)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, html.encode())
        return ReportResult(file=str(path), notes=self.notes)
