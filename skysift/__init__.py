"""Skysift: active learning for satellite imagery.

`Client` is the entry point. `results` has the types that it returns, and `errors` the exceptions
that it raises.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skysift import results
from skysift_core import errors
from skysift_core.enums import BudgetUnit, PickKind, PickStatus, Split, Task
from skysift_core.errors import SkysiftError

if TYPE_CHECKING:
    from selection_service.kernels.k_center import k_center
    from selection_service.kernels.ward import ward_clusters
    from skysift.client import Client
    from skysift_core.models.tensor_contract import TensorName

__all__ = [
    "BudgetUnit",
    "Client",
    "PickKind",
    "PickStatus",
    "SkysiftError",
    "Split",
    "Task",
    "TensorName",
    "errors",
    "k_center",
    "results",
    "ward_clusters",
]

# These load NumPy, numba or gRPC. Importing them on first use keeps the command line's start fast.
_LAZY_EXPORTS = {
    "Client": "skysift.client",
    "TensorName": "skysift_core.models.tensor_contract",
    "k_center": "selection_service.kernels.k_center",
    "ward_clusters": "selection_service.kernels.ward",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'skysift' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)
