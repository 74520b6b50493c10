"""Exact PCA for data too large for memory, with labelled results."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from streampca._errors import (
    ConvergenceWarning,
    FormatError,
    LayoutError,
    MissingDataError,
    PlanError,
    StorageError,
    StreamPCAError,
)
from streampca._version import VERSION as _VERSION

if _TYPE_CHECKING:
    from streampca._api.functions import accumulate, fit, load, plan, write
    from streampca._methods.compare import compare
    from streampca._methods.coupled import cca, mca
    from streampca._methods.dmd import dmd
    from streampca._methods.extended import extended
    from streampca._methods.groups import fit_by
    from streampca._methods.hilbert import hilbert
    from streampca._methods.mnf import mnf
    from streampca._methods.pop import pop
    from streampca._methods.regress import regress
    from streampca._methods.spod import spod
    from streampca._methods.tica import tica
    from streampca._models.coupled import CoupledField, CoupledModel
    from streampca._models.evolving import ExtendedModel, HilbertModel, POPModel
    from streampca._models.model import RotatedModel
    from streampca._models.paired import MNFModel, TICAModel
    from streampca._models.pca_model import PCAModel
    from streampca._models.spectral import DMDModel, SPODModel
    from streampca._models.statistics import Statistics, merge
    from streampca._run.plan import Plan
    from streampca._sources.opening import open_data

__version__ = _VERSION
__all__ = [
    "ConvergenceWarning",
    "CoupledField",
    "CoupledModel",
    "DMDModel",
    "ExtendedModel",
    "FormatError",
    "HilbertModel",
    "LayoutError",
    "MNFModel",
    "MissingDataError",
    "PCAModel",
    "POPModel",
    "Plan",
    "PlanError",
    "RotatedModel",
    "SPODModel",
    "Statistics",
    "StorageError",
    "StreamPCAError",
    "TICAModel",
    "accumulate",
    "cca",
    "compare",
    "dmd",
    "extended",
    "fit",
    "fit_by",
    "hilbert",
    "load",
    "mca",
    "merge",
    "mnf",
    "open_data",
    "plan",
    "pop",
    "regress",
    "spod",
    "tica",
    "write",
]

# Imported on first use, so that `streampca --help` does not wait for Dask and xarray.
_HOMES = {
    **dict.fromkeys(["accumulate", "fit", "load", "plan", "write"], "_api.functions"),
    **dict.fromkeys(["Statistics", "merge"], "_models.statistics"),
    **dict.fromkeys(["cca", "mca"], "_methods.coupled"),
    **{name: f"_methods.{name}" for name in ("extended", "hilbert", "pop", "regress")},
    **dict.fromkeys(["CoupledField", "CoupledModel"], "_models.coupled"),
    **dict.fromkeys(["ExtendedModel", "HilbertModel", "POPModel"], "_models.evolving"),
    **{name: f"_methods.{name}" for name in ("compare", "dmd", "mnf", "spod", "tica")},
    "fit_by": "_methods.groups",
    **dict.fromkeys(["MNFModel", "TICAModel"], "_models.paired"),
    **dict.fromkeys(["DMDModel", "SPODModel"], "_models.spectral"),
    "PCAModel": "_models.pca_model",
    "RotatedModel": "_models.model",
    "Plan": "_run.plan",
    "open_data": "_sources.opening",
    "sklearn": "sklearn",
}


def __getattr__(name: str) -> _Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streampca' has no attribute {name!r}")
    module = _import_module(f"streampca.{_HOMES[name]}")
    return module if name == "sklearn" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
