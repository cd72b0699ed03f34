"""The options that several commands share.

A `tuple` option takes one comma-separated value, and a `list` option is repeatable. The fields of
a group have the names of the `Client` keywords that receive them.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from skysift.formats.registry import LABEL_FORMATS
from skysift.workspace import DEFAULT_WORKSPACE
from skysift_core.enums import BudgetUnit, Task

# No real argument can contain a NUL character.
_ANY_CLASS = "\0"
_DEFAULT_SHARED_MEMORY_PREFIX = "skysift-"
IMPLICIT_VALUES = {"--new-class": _ANY_CLASS, "--shared-memory": _DEFAULT_SHARED_MEMORY_PREFIX}
"""The options whose value is optional, and the value that each has without one."""

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON object.")]
DryRunFlag = Annotated[bool, Parameter(help="Show what would happen, and change nothing.")]
OverwriteFlag = Annotated[bool, Parameter(help="Replace the output if it exists.")]
TaskOption = Annotated[
    Task,
    Parameter(
        metavar="TASK",
        choices=Task,
        help="Segment with a U-Net, or detect with a Faster R-CNN.",
    ),
]
ModelOption = Annotated[
    str | None,
    Parameter(
        metavar="NAME[:VERSION]",
        help="The model to use. Default: the served version of the only model.",
    ),
]


@Parameter(name="*", group="Workspace")
@dataclass(frozen=True, kw_only=True)
class WorkspaceOptions:
    """The location of the workspace and of the model repository."""

    workspace: Annotated[
        Path, Parameter(alias="-w", metavar="DIR", help="The workspace directory.")
    ] = Path(DEFAULT_WORKSPACE)
    models: Annotated[
        str | None,
        Parameter(metavar="DIR", help="The model repository, if it is not the workspace's."),
    ] = None


@Parameter(name="*", group="Security")
@dataclass(frozen=True, kw_only=True)
class SecurityOptions:
    """The credentials of a client or a service."""

    tls_ca: Annotated[
        str | None,
        Parameter(
            metavar="FILE",
            help="Use TLS for outgoing calls, and trust this certificate authority. "
            "'system' trusts the public authorities.",
        ),
    ] = None
    tls_cert: Annotated[
        str | None, Parameter(metavar="FILE", help="The PEM certificate of this process.")
    ] = None
    tls_key: Annotated[
        str | None, Parameter(metavar="FILE", help="The private key of --tls-cert.")
    ] = None
    token_file: Annotated[
        str | None, Parameter(metavar="FILE", help="A file with the service's bearer token.")
    ] = None
    insecure: Annotated[bool, Parameter(help="Allow non-loopback addresses without TLS.")] = False


DEFAULT_SECURITY_OPTIONS = SecurityOptions()


@Parameter(name="*", group="Workspace")
@dataclass(frozen=True, kw_only=True)
class ConnectionOptions(WorkspaceOptions):
    """The workspace or the selection service that a command works on."""

    server: Annotated[
        str | None,
        Parameter(
            metavar="HOST:PORT", help="Use a running selection service instead of a workspace."
        ),
    ] = None
    security: SecurityOptions = DEFAULT_SECURITY_OPTIONS


@Parameter(name="*", group="Scenes")
@dataclass(frozen=True, kw_only=True)
class SceneOptions:
    """How scene files are read."""

    bands: Annotated[
        tuple[int, ...], Parameter(metavar="N,N", help="The 1-based bands to read. Default: all.")
    ] = ()
    scene_crs: Annotated[
        str | None,
        Parameter(metavar="EPSG:N", help="The CRS of scenes that have only a world file."),
    ] = None
    scene_gsd: Annotated[
        float | None,
        Parameter(metavar="M", help="The metres per pixel of scenes without georeferencing."),
    ] = None


@Parameter(name="*", group="Workspace settings")
@dataclass(frozen=True, kw_only=True)
class SettingsOptions:
    """The settings that a workspace receives with its first scenes."""

    tile_size: Annotated[
        int | None,
        Parameter(metavar="PX", help="The tile size in pixels, after scaling. Default: 512."),
    ] = None
    scale: Annotated[
        float | None,
        Parameter(
            metavar="F", help="Resample all scenes by this factor; 0.25 quarters the resolution."
        ),
    ] = None
    gsd: Annotated[
        float | None,
        Parameter(metavar="M", help="Resample all scenes to this many metres per pixel."),
    ] = None
    classes: Annotated[
        tuple[str, ...],
        Parameter(metavar="A,B", help="The class names. Default: those of the first label file."),
    ] = ()


@Parameter(name="*", group="Label files")
@dataclass(frozen=True, kw_only=True)
class LabelFileOptions:
    """How a label file is read."""

    format: Annotated[
        str | None,
        Parameter(
            metavar="FORMAT",
            help=f"The format: {', '.join(LABEL_FORMATS)}. Default: detected from the file.",
        ),
    ] = None
    crs: Annotated[
        str | None,
        Parameter(
            metavar="EPSG:N",
            help="The CRS of the labels, if the file declares none. 'scene' is the scenes' CRS.",
        ),
    ] = None
    layer: Annotated[
        str | None,
        Parameter(metavar="NAME", help="The layer to read from a GeoPackage that has several."),
    ] = None
    class_property: Annotated[
        str, Parameter(metavar="NAME", help="The property that holds an object's class.")
    ] = "class"
    default_class: Annotated[
        str | None, Parameter(metavar="NAME", help="The class of objects that have none.")
    ] = None
    class_names: Annotated[
        str | None, Parameter(metavar="A,B | FILE", help="The names of numbered classes.")
    ] = None
    skip_invalid: Annotated[bool, Parameter(help="Import only the valid labels.")] = False
    new_classes: Annotated[
        list[str] | None,
        Parameter(
            name="--new-class",
            metavar="[NAME]",
            help="Accept this new class, or any new class if NAME is omitted. Repeatable.",
        ),
    ] = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the label keywords of `Client.add` and `Client.import_labels`."""
        new_classes: Sequence[str] = self.new_classes or []
        return asdict(self) | {
            "class_names": () if self.class_names is None else self.class_names,
            "new_classes": True if _ANY_CLASS in new_classes else new_classes,
        }


@Parameter(name="*", group="Strategy options")
@dataclass(frozen=True, kw_only=True)
class StrategyOptions:
    """The budget unit and the hyperparameters of the strategies."""

    unit: Annotated[
        BudgetUnit | None,
        Parameter(
            metavar="UNIT",
            choices=BudgetUnit,
            help="The unit of --budget: by default objects with a detector, and otherwise tiles.",
        ),
    ] = None
    preselect: Annotated[
        float | None,
        Parameter(
            metavar="F",
            help="The fraction of the pool that pre-selection keeps, "
            "with a minimum of 20 times --budget. Default: 0.05.",
        ),
    ] = None
    beta: Annotated[
        float | None,
        Parameter(
            metavar="F",
            help="How far a region extends around its first box, in box sizes. Default: 3.",
        ),
    ] = None
    gamma: Annotated[
        float | None,
        Parameter(
            metavar="F",
            help="The similarity below which a detection joins a region. Default: 0.5.",
        ),
    ] = None


@Parameter(name="*", group="Monitoring")
@dataclass(frozen=True, kw_only=True)
class MonitoringOptions:
    """The metrics and the log of a long-running process."""

    metrics: Annotated[
        str | None,
        Parameter(metavar="HOST:PORT", help="Serve Prometheus metrics at this address."),
    ] = None
    log_level: Annotated[
        str,
        Parameter(
            metavar="LEVEL", choices=("debug", "info", "warning"), help="The lowest level to log."
        ),
    ] = "info"


DEFAULT_WORKSPACE_OPTIONS = WorkspaceOptions()
DEFAULT_CONNECTION_OPTIONS = ConnectionOptions()
DEFAULT_SCENE_OPTIONS = SceneOptions()
DEFAULT_SETTINGS_OPTIONS = SettingsOptions()
DEFAULT_LABEL_FILE_OPTIONS = LabelFileOptions()
DEFAULT_STRATEGY_OPTIONS = StrategyOptions()
DEFAULT_MONITORING_OPTIONS = MonitoringOptions()
