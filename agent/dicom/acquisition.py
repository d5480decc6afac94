"""Acquisition parameters of a stack, from its headers."""

import re
from statistics import fmean

from agent.dicom.stack import Stack
from cadcore.findings import Acquisition

_SHARP_KERNEL = re.compile(
    r"lung|bone|sharp|edge|[BI][a-z]?[5-9]\d|FC[358]\d|^[DEL]$|^Y", re.IGNORECASE
)


def is_sharp_kernel(kernel: str) -> bool:
    """Return whether the Convolution Kernel `kernel` is a lung, bone or other edge-enhancing one."""
    return bool(_SHARP_KERNEL.search(kernel))


def get_acquisition(stack: Stack) -> Acquisition:
    """Return the technique of `stack`. CTDIvol is the mean over its slices, since tube current varies."""
    doses = [slice_ref.header.ctdi_vol for slice_ref in stack.slices if slice_ref.header.ctdi_vol]
    return Acquisition(
        kernel=stack.series.kernel,
        sharp_kernel=is_sharp_kernel(stack.series.kernel),
        slice_mm=round(stack.thickness, 3),
        interval_mm=round(stack.grid.spacing[0], 3),
        kvp=stack.series.kvp,
        ctdi_vol_mgy=round(fmean(doses), 2) if doses else None,
        ctdi_phantom=stack.series.ctdi_phantom,
    )
