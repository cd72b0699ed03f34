import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import pytest

from skysift_core.errors import (
    CorruptModelError,
    InvalidArgumentError,
    ModelNotFoundError,
    NoPreviousVersionError,
    UnsupportedFormatVersionError,
)
from skysift_core.models.manifest import ENCODER_MANIFEST
from skysift_core.models.model_repository import ModelRepository


@pytest.fixture
def repository(tmp_path):
    """A repository with three versions of "model", none of which is served."""
    repository = ModelRepository(tmp_path)
    for weights in (b"one", b"two", b"three"):
        repository.publish_version("model", ENCODER_MANIFEST, weights)
    return repository


def test_rollback_skips_versions_that_were_never_served(repository):
    assert repository.get_served_version("model") is None
    repository.promote_version("model", 1)
    repository.promote_version("model", 3)
    assert repository.resolve_reference(None) == ("model", 3)
    assert repository.roll_back("model") == repository.get_served_version("model") == 1
    with pytest.raises(NoPreviousVersionError):
        repository.roll_back("model")


def test_concurrent_publishers_get_distinct_versions(tmp_path):
    def publish_weights(weights):
        return ModelRepository(tmp_path).publish_version("model", ENCODER_MANIFEST, weights)

    expected = [bytes([index]) for index in range(16)]
    with ThreadPoolExecutor(8) as executor:
        versions = list(executor.map(publish_weights, expected))
    actual = [ModelRepository(tmp_path).load_weights("model", version) for version in versions]
    assert actual == expected


def test_promotion_rejects_corrupt_weights(repository, tmp_path):
    (tmp_path / "model/2/weights.safetensors").write_bytes(b"tw")
    with pytest.raises(CorruptModelError):
        repository.promote_version("model", 2)


def test_loading_rejects_newer_manifest_format(repository, tmp_path):
    (tmp_path / "model/1/manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UnsupportedFormatVersionError, match="99"):
        repository.load_manifest("model", 1)


@pytest.mark.parametrize(
    ("reference", "error_class"),
    [
        ("../model", InvalidArgumentError),
        ("model:x", InvalidArgumentError),
        ("model:9", ModelNotFoundError),
        ("other", ModelNotFoundError),
    ],
)
def test_resolution_rejects_invalid_reference(repository, reference, error_class):
    with pytest.raises(error_class):
        repository.resolve_reference(reference)


def test_recovery_completes_interrupted_promotion(tmp_path):
    repository = ModelRepository(tmp_path)
    with patch.object(repository, "_write_history", side_effect=SystemExit), suppress(SystemExit):
        repository.publish_version("model", ENCODER_MANIFEST, b"", serve=True)
    assert repository.list_versions("model") == [1]
    assert repository.get_served_version("model") is None
    repository.recover_promotion("model")
    assert repository.get_served_version("model") == 1
