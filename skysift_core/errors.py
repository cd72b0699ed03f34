"""The errors that Skysift raises, one class for each cause.

A direct subclass of `SkysiftError` is a category with its own gRPC status code. Each class has a
stable `reason`, which travels in `google.rpc.ErrorInfo`, so a client raises the class that the
service raised. Control flow depends on these classes and never on message text.

A message is one line: the cause, a semicolon, and the remedy. It names API fields and `Client`
keywords in backticks. Only the command line names flags and commands.
"""

from typing import ClassVar


class SkysiftError(Exception):
    """The base class of all expected errors."""

    reason: ClassVar[str] = "INTERNAL"


class TrainingDivergedError(SkysiftError):
    """A training run produced weights that are not finite."""

    reason = "TRAINING_DIVERGED"


class WorkerLostError(SkysiftError):
    """A worker process of a study was killed."""

    reason = "WORKER_LOST"


class WrongServiceError(SkysiftError):
    """The address belongs to a gRPC server that is not a Skysift selection service."""

    reason = "WRONG_SERVICE"


class InvalidArgumentError(SkysiftError, ValueError):
    """An argument or a file is invalid, whatever the state of the workspace."""

    reason = "INVALID_INPUT"


class InvalidOptionError(InvalidArgumentError):
    """An option has a value that is not allowed, or cannot be combined with another option."""

    reason = "INVALID_OPTION"


class MalformedRequestError(InvalidArgumentError):
    """A required part of a request is missing, repeated or malformed."""

    reason = "MALFORMED_REQUEST"


class InvalidAddressError(InvalidArgumentError):
    """A network address or a database URL is malformed, or its port is in use."""

    reason = "INVALID_ADDRESS"


class OutOfRangeError(InvalidArgumentError):
    """A number is outside its allowed range."""

    reason = "OUT_OF_RANGE"


class LimitExceededError(InvalidArgumentError):
    """An input exceeds a documented size limit."""

    reason = "LIMIT_EXCEEDED"


class InvalidPathError(InvalidArgumentError):
    """A path does not exist, cannot be listed, or is not of the required kind."""

    reason = "INVALID_PATH"


class OutputExistsError(InvalidArgumentError):
    """Writing the output would overwrite an existing file or directory."""

    reason = "OUTPUT_EXISTS"


class UnreadableSceneError(InvalidArgumentError):
    """A scene cannot be opened or decoded."""

    reason = "UNREADABLE_SCENE"


class IncompatibleSceneError(InvalidArgumentError):
    """A scene's bands, data type or resolution do not match the workspace or the model."""

    reason = "INCOMPATIBLE_SCENE"


class InvalidCrsError(InvalidArgumentError):
    """A CRS is unknown, ambiguous, or inconsistent with the coordinates."""

    reason = "INVALID_CRS"


class MalformedFileError(InvalidArgumentError):
    """A label file or another input file cannot be parsed."""

    reason = "MALFORMED_FILE"


class InvalidLabelError(InvalidArgumentError):
    """One label has an invalid geometry, position or class name."""

    reason = "INVALID_LABEL"


class UnmatchedLabelsError(InvalidArgumentError):
    """Labels match no scene or pick that the request covers."""

    reason = "UNMATCHED_LABELS"


class AmbiguousLabelsError(InvalidArgumentError):
    """Labels match more than one scene or pick."""

    reason = "AMBIGUOUS_LABELS"


class UnknownClassError(InvalidArgumentError):
    """A class is not one of the workspace's classes, or looks like a misspelling of one."""

    reason = "UNKNOWN_CLASS"


class EmptyImportError(InvalidArgumentError):
    """An import has no objects and marks no pick as done or skipped."""

    reason = "EMPTY_IMPORT"


class InvalidAoiError(InvalidArgumentError):
    """An area of interest has no polygons, or overlaps no pool scene."""

    reason = "INVALID_AOI"


class UnknownStrategyError(InvalidArgumentError):
    """No strategy of that name is available for the request."""

    reason = "UNKNOWN_STRATEGY"


class InvalidModelNameError(InvalidArgumentError):
    """A model name or reference is malformed, or belongs to a model of another task."""

    reason = "INVALID_MODEL_NAME"


class StateDictMismatchError(InvalidArgumentError):
    """The import options do not match the state dict or the workspace's scenes."""

    reason = "STATE_DICT_MISMATCH"


class InsufficientScenesError(InvalidArgumentError):
    """A study has too few labelled scenes for its test split, its start and its pool."""

    reason = "INSUFFICIENT_SCENES"


class InvalidSharedMemoryRegionError(InvalidArgumentError):
    """A shared-memory region is already registered, or was truncated."""

    reason = "INVALID_SHARED_MEMORY_REGION"


class AmbiguousModelError(InvalidArgumentError):
    """There are several models, and the request names none."""

    reason = "AMBIGUOUS_MODEL"


class InvalidTensorError(InvalidArgumentError):
    """A tensor or an array has an invalid name, type, shape or value."""

    reason = "INVALID_TENSOR"


class InsecureTransportError(InvalidArgumentError):
    """The settings would expose a service or credentials to other machines without TLS."""

    reason = "INSECURE_TRANSPORT"


class NotFoundError(SkysiftError):
    """The named resource does not exist."""

    reason = "NOT_FOUND"


class WorkspaceNotFoundError(NotFoundError):
    """There is no workspace or ledger at the path."""

    reason = "WORKSPACE_NOT_FOUND"


class ModelNotFoundError(NotFoundError):
    """The named model or version does not exist."""

    reason = "MODEL_NOT_FOUND"


class BatchNotFoundError(NotFoundError):
    """The named batch, or the operation that produces it, does not exist."""

    reason = "BATCH_NOT_FOUND"


class PickNotFoundError(NotFoundError):
    """The batch has no pick with that id."""

    reason = "PICK_NOT_FOUND"


class SceneNotFoundError(NotFoundError):
    """No registered scene is under the directory."""

    reason = "SCENE_NOT_FOUND"


class SharedMemoryRegionNotFoundError(NotFoundError):
    """The shared-memory region is not registered, as after a restart of the service."""

    reason = "SHARED_MEMORY_REGION_NOT_FOUND"


class ConflictError(SkysiftError):
    """The request contradicts an earlier one."""

    reason = "CONFLICT"


class RequestMismatchError(ConflictError):
    """A request id, batch directory or study directory is reused with other arguments."""

    reason = "REQUEST_MISMATCH"


class DirectoryInUseError(ConflictError):
    """The output directory holds another batch, or a demo or a new study needs it empty."""

    reason = "DIRECTORY_IN_USE"


class DuplicateSceneError(ConflictError):
    """The path is already registered as another scene."""

    reason = "DUPLICATE_SCENE"


class SettingsConflictError(ConflictError):
    """The requested tile size or resolution differs from the workspace's."""

    reason = "SETTINGS_CONFLICT"


class SceneChangedError(ConflictError):
    """A scene that has labels or picks has changed since it was added."""

    reason = "SCENE_CHANGED"


class SplitConflictError(ConflictError):
    """A scene that has labels or picks cannot move to another split."""

    reason = "SPLIT_CONFLICT"


class LockHeldError(ConflictError):
    """Another process is training the same model or running the same study."""

    reason = "LOCK_HELD"


class FailedPreconditionError(SkysiftError):
    """The state of the workspace or of a service does not allow the request."""

    reason = "NOT_READY"


class NoScenesError(FailedPreconditionError):
    """The workspace has no scenes."""

    reason = "NO_SCENES"


class PoolExhaustedError(FailedPreconditionError):
    """The pool has no selectable tile."""

    reason = "POOL_EXHAUSTED"


class PoolUnreadableError(FailedPreconditionError):
    """No tile is selectable because the remaining scenes are unreadable."""

    reason = "POOL_UNREADABLE"


class InsufficientLabelsError(FailedPreconditionError):
    """There are no labelled objects, or no reviewed background, to train on."""

    reason = "INSUFFICIENT_LABELS"


class NoTestScenesError(FailedPreconditionError):
    """There are no test scenes with objects to evaluate on."""

    reason = "NO_TEST_SCENES"


class NoTrainedModelError(FailedPreconditionError):
    """The request needs a trained model, and none is served."""

    reason = "NO_TRAINED_MODEL"


class NoPreviousVersionError(FailedPreconditionError):
    """No version was served before the current one, so there is nothing to roll back to."""

    reason = "NO_PREVIOUS_VERSION"


class IncompatibleModelError(FailedPreconditionError):
    """The model's task, classes, bands or resolution do not match the request."""

    reason = "INCOMPATIBLE_MODEL"


class MissingModelOutputError(FailedPreconditionError):
    """The model cannot compute an output that the request needs."""

    reason = "MISSING_MODEL_OUTPUT"


class InvalidModelOutputError(FailedPreconditionError):
    """The model returned values that violate the tensor contract."""

    reason = "INVALID_MODEL_OUTPUT"


class CorruptModelError(FailedPreconditionError):
    """The manifest or the weights of a version are corrupt."""

    reason = "CORRUPT_MODEL"


class ModelIndexUnavailableError(FailedPreconditionError):
    """The inference server does not list its models."""

    reason = "MODEL_INDEX_UNAVAILABLE"


class ModelRepositoryUnavailableError(FailedPreconditionError):
    """The model repository is not accessible from this machine."""

    reason = "MODEL_REPOSITORY_UNAVAILABLE"


class PretrainedWeightsUnavailableError(FailedPreconditionError):
    """The pretrained encoder weights are not cached and cannot be downloaded."""

    reason = "PRETRAINED_WEIGHTS_UNAVAILABLE"


class UnsupportedFormatVersionError(FailedPreconditionError):
    """A ledger or a manifest has a format version that this release does not read."""

    reason = "UNSUPPORTED_FORMAT_VERSION"


class LedgerUnavailableError(FailedPreconditionError):
    """The ledger database cannot be read or written."""

    reason = "LEDGER_UNAVAILABLE"


class DiskFullError(FailedPreconditionError):
    """The service's disk is full."""

    reason = "DISK_FULL"


class MissingDependencyError(FailedPreconditionError):
    """An optional dependency is not installed."""

    reason = "MISSING_DEPENDENCY"


class SharedMemoryUnavailableError(FailedPreconditionError):
    """Shared memory is disabled or has no free capacity."""

    reason = "SHARED_MEMORY_UNAVAILABLE"


class InferenceTokenRejectedError(FailedPreconditionError):
    """The inference service rejected the selection service's token."""

    reason = "INFERENCE_TOKEN_REJECTED"


class StorageAccessDeniedError(FailedPreconditionError):
    """S3 denies access to a scene."""

    reason = "STORAGE_ACCESS_DENIED"


class StudyIncompleteError(FailedPreconditionError):
    """The directory holds no finished study."""

    reason = "STUDY_INCOMPLETE"


class PermissionDeniedError(SkysiftError):
    """The caller may not access the resource."""

    reason = "PERMISSION_DENIED"


class OutsideImageryRootsError(PermissionDeniedError):
    """A path is outside the service's imagery roots."""

    reason = "OUTSIDE_IMAGERY_ROOTS"


class UnauthenticatedError(SkysiftError):
    """The caller's token is missing or wrong."""

    reason = "UNAUTHENTICATED"


class ResourceExhaustedError(SkysiftError):
    """A server limit was reached. Unless this is an `OverloadedError`, a retry fails again."""

    reason = "RESOURCE_EXHAUSTED"


class OverloadedError(ResourceExhaustedError):
    """The service is at capacity, and a later retry can succeed."""

    reason = "OVERLOADED"


class UnavailableError(SkysiftError):
    """A service cannot be reached, or is shutting down."""

    reason = "UNAVAILABLE"


class ShuttingDownError(UnavailableError):
    """The service is shutting down, and accepts no new work."""

    reason = "SHUTTING_DOWN"


class SelectionServiceUnreachableError(UnavailableError):
    """The selection service cannot be reached."""

    reason = "SELECTION_SERVICE_UNREACHABLE"


class InferenceServiceUnreachableError(UnavailableError):
    """The inference service cannot be reached."""

    reason = "INFERENCE_SERVICE_UNREACHABLE"


class StorageUnavailableError(UnavailableError):
    """S3 did not answer, or did not deliver an object."""

    reason = "STORAGE_UNAVAILABLE"


class ClusterUnavailableError(UnavailableError):
    """The Dask cluster cannot run a scan."""

    reason = "CLUSTER_UNAVAILABLE"


class CancelledError(SkysiftError):
    """The work was cancelled on request."""

    reason = "CANCELLED"


def require_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise `OutOfRangeError` unless `minimum <= value <= maximum`, which NaN never is.

    `name` is an API field, or a phrase that describes the value.
    """
    if not minimum <= value <= maximum:
        subject = f"`{name}`" if name.isidentifier() else name
        raise OutOfRangeError(
            f"{subject} is {value:g}; give a value from {minimum:,} to {maximum:,}"
        )
