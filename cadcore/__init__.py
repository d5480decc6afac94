"""Lung nodule analysis: arrays in, findings out, with no DICOM, network, database or configuration.

The names in `__all__` are the public API (docs/api.md). Everything else may change in any release.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reports its use to Microsoft unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from cadcore.api import CtScan, analyze_scan
    from cadcore.errors import InputError
    from cadcore.findings import Acquisition, Findings, Nodule, RiskFactors
    from cadcore.imaging.itk_conversion import to_itk_image

__all__ = [
    "Acquisition",
    "CtScan",
    "Findings",
    "InputError",
    "Nodule",
    "RiskFactors",
    "analyze_scan",
    "to_itk_image",
]

# Imported on first use, so that an idle node loads neither numba nor ONNX Runtime.
_MODULE_BY_EXPORT = {
    "Acquisition": "findings",
    "CtScan": "api",
    "Findings": "findings",
    "InputError": "errors",
    "Nodule": "findings",
    "RiskFactors": "findings",
    "analyze_scan": "api",
    "to_itk_image": "imaging.itk_conversion",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return __all__
