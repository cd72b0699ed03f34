"""Prometheus gauges that are read from the ledger."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from selection_service.ledger import views
from selection_service.ledger.batches import load_running_progress
from selection_service.ledger.database import Ledger


class LedgerCollector(Collector):
    """Queries the ledger at each scrape, so that all replicas report the same values."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the workspace's counts and the progress of its running selections."""
        with self._ledger.begin_read() as connection:
            status = views.load_status(connection)
            progress = load_running_progress(connection)
        gauges = [
            ("tiles", "Tiles in all scenes.", status["tiles"]),
            ("reviewed_tiles", "Tiles that are fully labelled.", status["reviewed_tiles"]),
            ("pending_picks", "Picks that await labels.", status["pending"]),
            ("labelled_objects", "Objects of all classes.", sum(status["objects"].values())),
            ("running_selections", "Selections running in any process.", len(progress)),
            (
                "scan_done_tiles",
                "Tiles processed in the current stages of the running selections.",
                sum(done_count for _, done_count, _ in progress),
            ),
            (
                "scan_planned_tiles",
                "Total tiles in the current stages of the running selections.",
                sum(total_count for _, _, total_count in progress),
            ),
        ]
        for name, description, value in gauges:
            yield GaugeMetricFamily(f"skysift_{name}", description, value)
