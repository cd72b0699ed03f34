"""Listing the versions in a model repository, and changing the served one."""

from typing import cast

from skysift.results import ModelVersionResult, PromoteResult
from skysift_core.errors import InvalidModelNameError
from skysift_core.models.manifest import get_sole_model_name, parse_model_reference
from skysift_core.models.model_repository import ModelRepository


def list_versions(repository: ModelRepository) -> list[ModelVersionResult]:
    """Return all versions of all models, ordered by name and version."""
    results = []
    for name in repository.list_names():
        served_version = repository.get_served_version(name)
        for version in repository.list_versions(name):
            manifest = repository.load_manifest(name, version)
            result = ModelVersionResult(
                name=name,
                version=version,
                served=version == served_version,
                task=str(manifest.task),
                backbone=manifest.detector.preset if manifest.detector else manifest.backbone,
                classes=manifest.classes,
                created=manifest.created,
                validation_ap50=manifest.metrics.get("ap50"),
            )
            results.append(cast(ModelVersionResult, {**result, **manifest.training}))
    return results


def promote_version(repository: ModelRepository, reference: str) -> PromoteResult:
    """Serve the version `reference`: NAME:VERSION, or VERSION alone if there is one model."""
    if reference.isdecimal():
        reference = f"{get_sole_model_name(repository.list_names())}:{reference}"
    _, requested_version = parse_model_reference(reference)
    if requested_version is None:
        raise InvalidModelNameError(f"{reference!r} names no version; give NAME:VERSION")
    name, version = repository.resolve_reference(reference)
    repository.promote_version(name, version)
    return PromoteResult(model=str(name), version=version)


def roll_back_model(repository: ModelRepository, name: str | None) -> PromoteResult:
    """Serve the previously served version of the model `name`, or of the only model."""
    if name and parse_model_reference(name)[1] is not None:
        raise InvalidModelNameError(
            f"{name!r} names a version; give only the model's name, or promote that version"
        )
    name, _ = repository.resolve_reference(name)
    return PromoteResult(model=str(name), version=repository.roll_back(name))
