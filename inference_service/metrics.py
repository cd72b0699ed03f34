"""Prometheus gauges that are computed at each scrape: model versions and GPU memory."""

import sys
from collections.abc import Iterator
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from skysift_core.models.model_repository import ModelRepository


class InferenceCollector(Collector):
    """Reports the state of a model repository, and the GPU memory of this process."""

    def __init__(self, repository: ModelRepository) -> None:
        self._repository = repository

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges, with one sample per model where they have a model label."""
        served_gauge = _create_model_gauge(
            "skysift_served_version", "The version that requests use by default."
        )
        ap50_gauge = _create_model_gauge(
            "skysift_served_validation_ap50", "AP50 of the served version on the validation scenes."
        )
        latest_gauge = _create_model_gauge(
            "skysift_latest_version", "The most recently published version, served or not."
        )
        # This service reports it, because a short training job exits before it can be scraped.
        timestamp_gauge = _create_model_gauge(
            "skysift_trainer_last_success_timestamp_seconds",
            "Publication time of the latest version.",
        )
        for name in self._repository.list_names():
            if served_version := self._repository.get_served_version(name):
                served_gauge.add_metric([name], served_version)
                ap50 = self._repository.load_manifest(name, served_version).metrics.get("ap50")
                if ap50 is not None:
                    ap50_gauge.add_metric([name], ap50)
            latest_version = self._repository.list_versions(name)[-1]
            latest_gauge.add_metric([name], latest_version)
            created = self._repository.load_manifest(name, latest_version).created
            timestamp_gauge.add_metric([name], datetime.fromisoformat(created).timestamp())
        yield from (served_gauge, ap50_gauge, latest_gauge, timestamp_gauge)
        yield GaugeMetricFamily(
            "skysift_gpu_memory_bytes", "GPU memory reserved by torch.", _get_reserved_gpu_bytes()
        )


def _create_model_gauge(name: str, description: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, description, labels=["model"])


def _get_reserved_gpu_bytes() -> int:
    # A scrape must not import torch, and can arrive while another thread is importing it.
    memory_reserved = getattr(sys.modules.get("torch.cuda"), "memory_reserved", None)
    return int(memory_reserved()) if memory_reserved else 0
