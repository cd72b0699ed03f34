from google.longrunning import operations_pb2 as _operations_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Split(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SPLIT_UNSPECIFIED: _ClassVar[Split]
    SPLIT_POOL: _ClassVar[Split]
    SPLIT_VALIDATION: _ClassVar[Split]
    SPLIT_TEST: _ClassVar[Split]

class PickStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PICK_STATUS_UNSPECIFIED: _ClassVar[PickStatus]
    PICK_STATUS_PENDING: _ClassVar[PickStatus]
    PICK_STATUS_DONE: _ClassVar[PickStatus]
    PICK_STATUS_SKIPPED: _ClassVar[PickStatus]
    PICK_STATUS_RELEASED: _ClassVar[PickStatus]

class PickKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PICK_KIND_UNSPECIFIED: _ClassVar[PickKind]
    PICK_KIND_TILE: _ClassVar[PickKind]
    PICK_KIND_REGION: _ClassVar[PickKind]
    PICK_KIND_BOX: _ClassVar[PickKind]
SPLIT_UNSPECIFIED: Split
SPLIT_POOL: Split
SPLIT_VALIDATION: Split
SPLIT_TEST: Split
PICK_STATUS_UNSPECIFIED: PickStatus
PICK_STATUS_PENDING: PickStatus
PICK_STATUS_DONE: PickStatus
PICK_STATUS_SKIPPED: PickStatus
PICK_STATUS_RELEASED: PickStatus
PICK_KIND_UNSPECIFIED: PickKind
PICK_KIND_TILE: PickKind
PICK_KIND_REGION: PickKind
PICK_KIND_BOX: PickKind

class Window(_message.Message):
    __slots__ = ("col", "row", "width", "height")
    COL_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    col: int
    row: int
    width: int
    height: int
    def __init__(self, col: _Optional[int] = ..., row: _Optional[int] = ..., width: _Optional[int] = ..., height: _Optional[int] = ...) -> None: ...

class Scene(_message.Message):
    __slots__ = ("name", "path", "width", "height", "bands", "dtype", "crs", "transform", "split", "band_numbers", "scale", "fingerprint")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    BANDS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    CRS_FIELD_NUMBER: _ClassVar[int]
    TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    BAND_NUMBERS_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    width: int
    height: int
    bands: int
    dtype: str
    crs: str
    transform: _containers.RepeatedScalarFieldContainer[float]
    split: Split
    band_numbers: _containers.RepeatedScalarFieldContainer[int]
    scale: float
    fingerprint: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., bands: _Optional[int] = ..., dtype: _Optional[str] = ..., crs: _Optional[str] = ..., transform: _Optional[_Iterable[float]] = ..., split: _Optional[_Union[Split, str]] = ..., band_numbers: _Optional[_Iterable[int]] = ..., scale: _Optional[float] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Box(_message.Message):
    __slots__ = ("min_x", "min_y", "max_x", "max_y")
    MIN_X_FIELD_NUMBER: _ClassVar[int]
    MIN_Y_FIELD_NUMBER: _ClassVar[int]
    MAX_X_FIELD_NUMBER: _ClassVar[int]
    MAX_Y_FIELD_NUMBER: _ClassVar[int]
    min_x: float
    min_y: float
    max_x: float
    max_y: float
    def __init__(self, min_x: _Optional[float] = ..., min_y: _Optional[float] = ..., max_x: _Optional[float] = ..., max_y: _Optional[float] = ...) -> None: ...

class Label(_message.Message):
    __slots__ = ("class_name", "box", "wkb", "image", "scene", "pick", "origin")
    CLASS_NAME_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    WKB_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    SCENE_FIELD_NUMBER: _ClassVar[int]
    PICK_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    class_name: str
    box: Box
    wkb: bytes
    image: str
    scene: str
    pick: str
    origin: str
    def __init__(self, class_name: _Optional[str] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., wkb: _Optional[bytes] = ..., image: _Optional[str] = ..., scene: _Optional[str] = ..., pick: _Optional[str] = ..., origin: _Optional[str] = ...) -> None: ...

class ListedImage(_message.Message):
    __slots__ = ("name", "width", "height", "partly_reviewed", "crs", "transform")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    PARTLY_REVIEWED_FIELD_NUMBER: _ClassVar[int]
    CRS_FIELD_NUMBER: _ClassVar[int]
    TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    name: str
    width: int
    height: int
    partly_reviewed: bool
    crs: str
    transform: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., partly_reviewed: _Optional[bool] = ..., crs: _Optional[str] = ..., transform: _Optional[_Iterable[float]] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("source", "crs", "new_classes", "accept_all_new_classes", "images", "objects", "classes", "relative", "skip_invalid")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CRS_FIELD_NUMBER: _ClassVar[int]
    NEW_CLASSES_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_ALL_NEW_CLASSES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_FIELD_NUMBER: _ClassVar[int]
    SKIP_INVALID_FIELD_NUMBER: _ClassVar[int]
    source: str
    crs: str
    new_classes: _containers.RepeatedScalarFieldContainer[str]
    accept_all_new_classes: bool
    images: _containers.RepeatedCompositeFieldContainer[ListedImage]
    objects: _containers.RepeatedCompositeFieldContainer[Label]
    classes: _containers.RepeatedScalarFieldContainer[str]
    relative: bool
    skip_invalid: bool
    def __init__(self, source: _Optional[str] = ..., crs: _Optional[str] = ..., new_classes: _Optional[_Iterable[str]] = ..., accept_all_new_classes: _Optional[bool] = ..., images: _Optional[_Iterable[_Union[ListedImage, _Mapping]]] = ..., objects: _Optional[_Iterable[_Union[Label, _Mapping]]] = ..., classes: _Optional[_Iterable[str]] = ..., relative: _Optional[bool] = ..., skip_invalid: _Optional[bool] = ...) -> None: ...

class SceneOptions(_message.Message):
    __slots__ = ("bands", "crs", "gsd")
    BANDS_FIELD_NUMBER: _ClassVar[int]
    CRS_FIELD_NUMBER: _ClassVar[int]
    GSD_FIELD_NUMBER: _ClassVar[int]
    bands: _containers.RepeatedScalarFieldContainer[int]
    crs: str
    gsd: float
    def __init__(self, bands: _Optional[_Iterable[int]] = ..., crs: _Optional[str] = ..., gsd: _Optional[float] = ...) -> None: ...

class AddScenesRequest(_message.Message):
    __slots__ = ("request_id", "paths", "split", "tile_size", "scale", "classes", "labels", "gsd", "scene_options", "accept_changed", "except_paths", "dry_run")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    TILE_SIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    GSD_FIELD_NUMBER: _ClassVar[int]
    SCENE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_CHANGED_FIELD_NUMBER: _ClassVar[int]
    EXCEPT_PATHS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    paths: _containers.RepeatedScalarFieldContainer[str]
    split: Split
    tile_size: int
    scale: float
    classes: _containers.RepeatedScalarFieldContainer[str]
    labels: Labels
    gsd: float
    scene_options: SceneOptions
    accept_changed: bool
    except_paths: _containers.RepeatedScalarFieldContainer[str]
    dry_run: bool
    def __init__(self, request_id: _Optional[str] = ..., paths: _Optional[_Iterable[str]] = ..., split: _Optional[_Union[Split, str]] = ..., tile_size: _Optional[int] = ..., scale: _Optional[float] = ..., classes: _Optional[_Iterable[str]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., gsd: _Optional[float] = ..., scene_options: _Optional[_Union[SceneOptions, _Mapping]] = ..., accept_changed: _Optional[bool] = ..., except_paths: _Optional[_Iterable[str]] = ..., dry_run: _Optional[bool] = ...) -> None: ...

class AddScenesResponse(_message.Message):
    __slots__ = ("added", "already_known", "tiles", "reviewed_scenes", "unreviewed_scenes", "objects", "labels_of_other_images", "notes", "objects_by_class", "new_classes")
    class ObjectsByClassEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ADDED_FIELD_NUMBER: _ClassVar[int]
    ALREADY_KNOWN_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    REVIEWED_SCENES_FIELD_NUMBER: _ClassVar[int]
    UNREVIEWED_SCENES_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_OF_OTHER_IMAGES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_BY_CLASS_FIELD_NUMBER: _ClassVar[int]
    NEW_CLASSES_FIELD_NUMBER: _ClassVar[int]
    added: int
    already_known: int
    tiles: int
    reviewed_scenes: int
    unreviewed_scenes: int
    objects: int
    labels_of_other_images: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    objects_by_class: _containers.ScalarMap[str, int]
    new_classes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, added: _Optional[int] = ..., already_known: _Optional[int] = ..., tiles: _Optional[int] = ..., reviewed_scenes: _Optional[int] = ..., unreviewed_scenes: _Optional[int] = ..., objects: _Optional[int] = ..., labels_of_other_images: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ..., objects_by_class: _Optional[_Mapping[str, int]] = ..., new_classes: _Optional[_Iterable[str]] = ...) -> None: ...

class RelocateScenesRequest(_message.Message):
    __slots__ = ("old_folder", "new_folder")
    OLD_FOLDER_FIELD_NUMBER: _ClassVar[int]
    NEW_FOLDER_FIELD_NUMBER: _ClassVar[int]
    old_folder: str
    new_folder: str
    def __init__(self, old_folder: _Optional[str] = ..., new_folder: _Optional[str] = ...) -> None: ...

class RelocateScenesResponse(_message.Message):
    __slots__ = ("relocated",)
    RELOCATED_FIELD_NUMBER: _ClassVar[int]
    relocated: int
    def __init__(self, relocated: _Optional[int] = ...) -> None: ...

class ListScenesRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "batch")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    batch: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., batch: _Optional[str] = ...) -> None: ...

class ListScenesResponse(_message.Message):
    __slots__ = ("scenes", "next_page_token")
    SCENES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    scenes: _containers.RepeatedCompositeFieldContainer[Scene]
    next_page_token: str
    def __init__(self, scenes: _Optional[_Iterable[_Union[Scene, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class SelectRequest(_message.Message):
    __slots__ = ("request_id", "budget", "strategy", "model", "seed", "preselect", "unit", "beta", "gamma", "aoi")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRESELECT_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    AOI_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    budget: int
    strategy: str
    model: str
    seed: int
    preselect: float
    unit: str
    beta: float
    gamma: float
    aoi: _containers.RepeatedCompositeFieldContainer[Labels]
    def __init__(self, request_id: _Optional[str] = ..., budget: _Optional[int] = ..., strategy: _Optional[str] = ..., model: _Optional[str] = ..., seed: _Optional[int] = ..., preselect: _Optional[float] = ..., unit: _Optional[str] = ..., beta: _Optional[float] = ..., gamma: _Optional[float] = ..., aoi: _Optional[_Iterable[_Union[Labels, _Mapping]]] = ...) -> None: ...

class SelectProgress(_message.Message):
    __slots__ = ("stage", "done", "total")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    stage: str
    done: int
    total: int
    def __init__(self, stage: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("id", "strategy", "model", "unit", "size", "notes", "cost")
    ID_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    id: str
    strategy: str
    model: str
    unit: str
    size: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    cost: int
    def __init__(self, id: _Optional[str] = ..., strategy: _Optional[str] = ..., model: _Optional[str] = ..., unit: _Optional[str] = ..., size: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ..., cost: _Optional[int] = ...) -> None: ...

class Point(_message.Message):
    __slots__ = ("x", "y")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ...) -> None: ...

class Pick(_message.Message):
    __slots__ = ("id", "scene", "window", "rank", "score", "reason", "status", "corners", "georeferenced", "chip", "kind", "cost")
    ID_FIELD_NUMBER: _ClassVar[int]
    SCENE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CORNERS_FIELD_NUMBER: _ClassVar[int]
    GEOREFERENCED_FIELD_NUMBER: _ClassVar[int]
    CHIP_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    id: str
    scene: str
    window: Window
    rank: int
    score: float
    reason: str
    status: PickStatus
    corners: _containers.RepeatedCompositeFieldContainer[Point]
    georeferenced: bool
    chip: Window
    kind: PickKind
    cost: int
    def __init__(self, id: _Optional[str] = ..., scene: _Optional[str] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., rank: _Optional[int] = ..., score: _Optional[float] = ..., reason: _Optional[str] = ..., status: _Optional[_Union[PickStatus, str]] = ..., corners: _Optional[_Iterable[_Union[Point, _Mapping]]] = ..., georeferenced: _Optional[bool] = ..., chip: _Optional[_Union[Window, _Mapping]] = ..., kind: _Optional[_Union[PickKind, str]] = ..., cost: _Optional[int] = ...) -> None: ...

class GetBatchRequest(_message.Message):
    __slots__ = ("id", "page_size", "page_token")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    id: str
    page_size: int
    page_token: str
    def __init__(self, id: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class GetBatchResponse(_message.Message):
    __slots__ = ("batch", "picks", "next_page_token")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    PICKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    picks: _containers.RepeatedCompositeFieldContainer[Pick]
    next_page_token: str
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., picks: _Optional[_Iterable[_Union[Pick, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class ReleaseBatchRequest(_message.Message):
    __slots__ = ("request_id", "id")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class ReleaseBatchResponse(_message.Message):
    __slots__ = ("released",)
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    released: int
    def __init__(self, released: _Optional[int] = ...) -> None: ...

class StreamChipsRequest(_message.Message):
    __slots__ = ("batch", "picks", "bands")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    PICKS_FIELD_NUMBER: _ClassVar[int]
    BANDS_FIELD_NUMBER: _ClassVar[int]
    batch: str
    picks: _containers.RepeatedScalarFieldContainer[str]
    bands: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, batch: _Optional[str] = ..., picks: _Optional[_Iterable[str]] = ..., bands: _Optional[_Iterable[int]] = ...) -> None: ...

class StreamChipsResponse(_message.Message):
    __slots__ = ("pick", "png", "last_part", "error")
    PICK_FIELD_NUMBER: _ClassVar[int]
    PNG_FIELD_NUMBER: _ClassVar[int]
    LAST_PART_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    pick: str
    png: bytes
    last_part: bool
    error: str
    def __init__(self, pick: _Optional[str] = ..., png: _Optional[bytes] = ..., last_part: _Optional[bool] = ..., error: _Optional[str] = ...) -> None: ...

class StreamPrefillsRequest(_message.Message):
    __slots__ = ("batch", "classes_only")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    CLASSES_ONLY_FIELD_NUMBER: _ClassVar[int]
    batch: str
    classes_only: bool
    def __init__(self, batch: _Optional[str] = ..., classes_only: _Optional[bool] = ...) -> None: ...

class StreamPrefillsResponse(_message.Message):
    __slots__ = ("pick", "objects", "classes", "notes")
    PICK_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    pick: str
    objects: _containers.RepeatedCompositeFieldContainer[SceneObject]
    classes: _containers.RepeatedScalarFieldContainer[str]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, pick: _Optional[str] = ..., objects: _Optional[_Iterable[_Union[SceneObject, _Mapping]]] = ..., classes: _Optional[_Iterable[str]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class ExplainBatchRequest(_message.Message):
    __slots__ = ("batch", "maps")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    MAPS_FIELD_NUMBER: _ClassVar[int]
    batch: str
    maps: int
    def __init__(self, batch: _Optional[str] = ..., maps: _Optional[int] = ...) -> None: ...

class ProjectedTiles(_message.Message):
    __slots__ = ("kind", "points")
    KIND_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    points: _containers.RepeatedCompositeFieldContainer[Point]
    def __init__(self, kind: _Optional[str] = ..., points: _Optional[_Iterable[_Union[Point, _Mapping]]] = ...) -> None: ...

class ExplainBatchResponse(_message.Message):
    __slots__ = ("tiles", "pick", "uncertainty", "width")
    TILES_FIELD_NUMBER: _ClassVar[int]
    PICK_FIELD_NUMBER: _ClassVar[int]
    UNCERTAINTY_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    tiles: _containers.RepeatedCompositeFieldContainer[ProjectedTiles]
    pick: str
    uncertainty: bytes
    width: int
    def __init__(self, tiles: _Optional[_Iterable[_Union[ProjectedTiles, _Mapping]]] = ..., pick: _Optional[str] = ..., uncertainty: _Optional[bytes] = ..., width: _Optional[int] = ...) -> None: ...

class StreamPredictionsRequest(_message.Message):
    __slots__ = ("paths", "model", "threshold", "probability", "uncertainty", "scene_options")
    PATHS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    UNCERTAINTY_FIELD_NUMBER: _ClassVar[int]
    SCENE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    model: str
    threshold: float
    probability: bool
    uncertainty: bool
    scene_options: SceneOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., model: _Optional[str] = ..., threshold: _Optional[float] = ..., probability: _Optional[bool] = ..., uncertainty: _Optional[bool] = ..., scene_options: _Optional[_Union[SceneOptions, _Mapping]] = ...) -> None: ...

class MapPart(_message.Message):
    __slots__ = ("name", "band", "window", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BAND_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    band: int
    window: Window
    values: bytes
    def __init__(self, name: _Optional[str] = ..., band: _Optional[int] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., values: _Optional[bytes] = ...) -> None: ...

class StreamPredictionsResponse(_message.Message):
    __slots__ = ("model", "classes", "scenes", "scene", "objects", "map", "tiles", "error", "notes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    SCENES_FIELD_NUMBER: _ClassVar[int]
    SCENE_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    model: str
    classes: _containers.RepeatedScalarFieldContainer[str]
    scenes: _containers.RepeatedCompositeFieldContainer[PredictedScene]
    scene: str
    objects: _containers.RepeatedCompositeFieldContainer[SceneObject]
    map: MapPart
    tiles: int
    error: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[str] = ..., classes: _Optional[_Iterable[str]] = ..., scenes: _Optional[_Iterable[_Union[PredictedScene, _Mapping]]] = ..., scene: _Optional[str] = ..., objects: _Optional[_Iterable[_Union[SceneObject, _Mapping]]] = ..., map: _Optional[_Union[MapPart, _Mapping]] = ..., tiles: _Optional[int] = ..., error: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class PredictedScene(_message.Message):
    __slots__ = ("scene", "tiles", "zoom", "map_width", "map_height")
    SCENE_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    ZOOM_FIELD_NUMBER: _ClassVar[int]
    MAP_WIDTH_FIELD_NUMBER: _ClassVar[int]
    MAP_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    scene: Scene
    tiles: int
    zoom: float
    map_width: int
    map_height: int
    def __init__(self, scene: _Optional[_Union[Scene, _Mapping]] = ..., tiles: _Optional[int] = ..., zoom: _Optional[float] = ..., map_width: _Optional[int] = ..., map_height: _Optional[int] = ...) -> None: ...

class Review(_message.Message):
    __slots__ = ("pick", "status")
    PICK_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    pick: str
    status: PickStatus
    def __init__(self, pick: _Optional[str] = ..., status: _Optional[_Union[PickStatus, str]] = ...) -> None: ...

class SubmitLabelsRequest(_message.Message):
    __slots__ = ("request_id", "batch", "all_reviewed", "replace", "reviews", "labels", "dry_run")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    ALL_REVIEWED_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    REVIEWS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    batch: str
    all_reviewed: bool
    replace: bool
    reviews: _containers.RepeatedCompositeFieldContainer[Review]
    labels: Labels
    dry_run: bool
    def __init__(self, request_id: _Optional[str] = ..., batch: _Optional[str] = ..., all_reviewed: _Optional[bool] = ..., replace: _Optional[bool] = ..., reviews: _Optional[_Iterable[_Union[Review, _Mapping]]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., dry_run: _Optional[bool] = ...) -> None: ...

class SubmitLabelsResponse(_message.Message):
    __slots__ = ("done", "skipped", "pending", "objects", "changed", "notes", "objects_by_class", "new_classes")
    class ObjectsByClassEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    DONE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_BY_CLASS_FIELD_NUMBER: _ClassVar[int]
    NEW_CLASSES_FIELD_NUMBER: _ClassVar[int]
    done: int
    skipped: int
    pending: int
    objects: int
    changed: bool
    notes: _containers.RepeatedScalarFieldContainer[str]
    objects_by_class: _containers.ScalarMap[str, int]
    new_classes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, done: _Optional[int] = ..., skipped: _Optional[int] = ..., pending: _Optional[int] = ..., objects: _Optional[int] = ..., changed: _Optional[bool] = ..., notes: _Optional[_Iterable[str]] = ..., objects_by_class: _Optional[_Mapping[str, int]] = ..., new_classes: _Optional[_Iterable[str]] = ...) -> None: ...

class StreamSnapshotRequest(_message.Message):
    __slots__ = ("unlabelled_tiles", "seed")
    UNLABELLED_TILES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    unlabelled_tiles: int
    seed: int
    def __init__(self, unlabelled_tiles: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class SnapshotHeader(_message.Message):
    __slots__ = ("revision", "tile_size", "scale", "classes", "gsd")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TILE_SIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    GSD_FIELD_NUMBER: _ClassVar[int]
    revision: int
    tile_size: int
    scale: float
    classes: _containers.RepeatedScalarFieldContainer[str]
    gsd: float
    def __init__(self, revision: _Optional[int] = ..., tile_size: _Optional[int] = ..., scale: _Optional[float] = ..., classes: _Optional[_Iterable[str]] = ..., gsd: _Optional[float] = ...) -> None: ...

class ReviewedArea(_message.Message):
    __slots__ = ("window", "classes", "kind")
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    window: Window
    classes: _containers.RepeatedScalarFieldContainer[str]
    kind: PickKind
    def __init__(self, window: _Optional[_Union[Window, _Mapping]] = ..., classes: _Optional[_Iterable[str]] = ..., kind: _Optional[_Union[PickKind, str]] = ...) -> None: ...

class SceneObject(_message.Message):
    __slots__ = ("class_name", "wkb", "score")
    CLASS_NAME_FIELD_NUMBER: _ClassVar[int]
    WKB_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    class_name: str
    wkb: bytes
    score: float
    def __init__(self, class_name: _Optional[str] = ..., wkb: _Optional[bytes] = ..., score: _Optional[float] = ...) -> None: ...

class SnapshotScene(_message.Message):
    __slots__ = ("scene", "areas", "objects", "unlabelled_tiles")
    SCENE_FIELD_NUMBER: _ClassVar[int]
    AREAS_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    UNLABELLED_TILES_FIELD_NUMBER: _ClassVar[int]
    scene: Scene
    areas: _containers.RepeatedCompositeFieldContainer[ReviewedArea]
    objects: _containers.RepeatedCompositeFieldContainer[SceneObject]
    unlabelled_tiles: _containers.RepeatedCompositeFieldContainer[Window]
    def __init__(self, scene: _Optional[_Union[Scene, _Mapping]] = ..., areas: _Optional[_Iterable[_Union[ReviewedArea, _Mapping]]] = ..., objects: _Optional[_Iterable[_Union[SceneObject, _Mapping]]] = ..., unlabelled_tiles: _Optional[_Iterable[_Union[Window, _Mapping]]] = ...) -> None: ...

class StreamSnapshotResponse(_message.Message):
    __slots__ = ("header", "scene")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SCENE_FIELD_NUMBER: _ClassVar[int]
    header: SnapshotHeader
    scene: SnapshotScene
    def __init__(self, header: _Optional[_Union[SnapshotHeader, _Mapping]] = ..., scene: _Optional[_Union[SnapshotScene, _Mapping]] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ("since_revision",)
    SINCE_REVISION_FIELD_NUMBER: _ClassVar[int]
    since_revision: int
    def __init__(self, since_revision: _Optional[int] = ...) -> None: ...

class ServedModel(_message.Message):
    __slots__ = ("name", "version", "task")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    task: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., task: _Optional[str] = ...) -> None: ...

class OpenBatch(_message.Message):
    __slots__ = ("id", "pending")
    ID_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    id: str
    pending: int
    def __init__(self, id: _Optional[str] = ..., pending: _Optional[int] = ...) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("scenes", "tiles", "pending", "objects", "models", "splits", "reviewed_tiles", "tile_size", "scale", "open_batches", "model_repository", "inference_error", "reviewed_regions", "gsd", "new_answers")
    class ObjectsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SplitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SCENES_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    SPLITS_FIELD_NUMBER: _ClassVar[int]
    REVIEWED_TILES_FIELD_NUMBER: _ClassVar[int]
    TILE_SIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    OPEN_BATCHES_FIELD_NUMBER: _ClassVar[int]
    MODEL_REPOSITORY_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_ERROR_FIELD_NUMBER: _ClassVar[int]
    REVIEWED_REGIONS_FIELD_NUMBER: _ClassVar[int]
    GSD_FIELD_NUMBER: _ClassVar[int]
    NEW_ANSWERS_FIELD_NUMBER: _ClassVar[int]
    scenes: int
    tiles: int
    pending: int
    objects: _containers.ScalarMap[str, int]
    models: _containers.RepeatedCompositeFieldContainer[ServedModel]
    splits: _containers.ScalarMap[str, int]
    reviewed_tiles: int
    tile_size: int
    scale: float
    open_batches: _containers.RepeatedCompositeFieldContainer[OpenBatch]
    model_repository: str
    inference_error: str
    reviewed_regions: int
    gsd: float
    new_answers: int
    def __init__(self, scenes: _Optional[int] = ..., tiles: _Optional[int] = ..., pending: _Optional[int] = ..., objects: _Optional[_Mapping[str, int]] = ..., models: _Optional[_Iterable[_Union[ServedModel, _Mapping]]] = ..., splits: _Optional[_Mapping[str, int]] = ..., reviewed_tiles: _Optional[int] = ..., tile_size: _Optional[int] = ..., scale: _Optional[float] = ..., open_batches: _Optional[_Iterable[_Union[OpenBatch, _Mapping]]] = ..., model_repository: _Optional[str] = ..., inference_error: _Optional[str] = ..., reviewed_regions: _Optional[int] = ..., gsd: _Optional[float] = ..., new_answers: _Optional[int] = ...) -> None: ...

class SelectFromFeaturesRequest(_message.Message):
    __slots__ = ("budget", "strategy", "seed", "dimension", "embeddings", "labelled_embeddings", "uncertainties")
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    DIMENSION_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    LABELLED_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    UNCERTAINTIES_FIELD_NUMBER: _ClassVar[int]
    budget: int
    strategy: str
    seed: int
    dimension: int
    embeddings: bytes
    labelled_embeddings: bytes
    uncertainties: bytes
    def __init__(self, budget: _Optional[int] = ..., strategy: _Optional[str] = ..., seed: _Optional[int] = ..., dimension: _Optional[int] = ..., embeddings: _Optional[bytes] = ..., labelled_embeddings: _Optional[bytes] = ..., uncertainties: _Optional[bytes] = ...) -> None: ...

class SelectFromFeaturesResponse(_message.Message):
    __slots__ = ("rows", "scores", "strategy", "notes")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    strategy: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, rows: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[float]] = ..., strategy: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class ImageDetections(_message.Message):
    __slots__ = ("name", "width", "height", "boxes", "scores", "class_probabilities", "features", "disagreement", "labeledness")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    CLASS_PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    DISAGREEMENT_FIELD_NUMBER: _ClassVar[int]
    LABELEDNESS_FIELD_NUMBER: _ClassVar[int]
    name: str
    width: int
    height: int
    boxes: bytes
    scores: bytes
    class_probabilities: bytes
    features: bytes
    disagreement: bytes
    labeledness: bytes
    def __init__(self, name: _Optional[str] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., boxes: _Optional[bytes] = ..., scores: _Optional[bytes] = ..., class_probabilities: _Optional[bytes] = ..., features: _Optional[bytes] = ..., disagreement: _Optional[bytes] = ..., labeledness: _Optional[bytes] = ...) -> None: ...

class SelectFromDetectionsRequest(_message.Message):
    __slots__ = ("budget", "strategy", "seed", "beta", "gamma", "images")
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    budget: int
    strategy: str
    seed: int
    beta: float
    gamma: float
    images: _containers.RepeatedCompositeFieldContainer[ImageDetections]
    def __init__(self, budget: _Optional[int] = ..., strategy: _Optional[str] = ..., seed: _Optional[int] = ..., beta: _Optional[float] = ..., gamma: _Optional[float] = ..., images: _Optional[_Iterable[_Union[ImageDetections, _Mapping]]] = ...) -> None: ...

class SelectFromDetectionsResponse(_message.Message):
    __slots__ = ("images", "detections", "windows", "scores", "costs", "strategy", "notes")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    DETECTIONS_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    images: _containers.RepeatedScalarFieldContainer[int]
    detections: _containers.RepeatedScalarFieldContainer[int]
    windows: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    costs: _containers.RepeatedScalarFieldContainer[int]
    strategy: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, images: _Optional[_Iterable[int]] = ..., detections: _Optional[_Iterable[int]] = ..., windows: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[float]] = ..., costs: _Optional[_Iterable[int]] = ..., strategy: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...
