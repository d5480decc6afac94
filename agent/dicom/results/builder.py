"""Builds the result objects that the destinations request."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from PIL import Image
from pydicom import Dataset

from agent.config import Output
from agent.dicom.results.cad_sr import build_cad_sr
from agent.dicom.results.capture import build_capture
from agent.dicom.results.gsps import build_gsps
from agent.dicom.results.rejection import build_rejection_note
from agent.dicom.results.seg import build_seg
from agent.dicom.results.source_images import ResultContext
from agent.dicom.results.sr import build_sr
from agent.reporting.images.captures import render_nodule_image, render_summary_image
from agent.reporting.outputs import get_capture_name, list_object_names


@dataclass(frozen=True)
class ResultObject:
    """A DICOM result under its output name. A secondary capture also has its rendered `image`."""

    name: str
    dataset: Dataset
    image: Image.Image | None = None


def build_results(
    context: ResultContext, destinations: Collection[Collection[Output]]
) -> Iterator[ResultObject]:
    """Yield each object that any of `destinations` requests. The SEG precedes the SR that references it."""

    names = list_object_names(context.findings, destinations, bool(context.predecessors))

    findings, seg = context.findings, None
    if "seg" in names and context.segmented_nodules:
        seg = build_seg(context)
        yield ResultObject("seg", seg)
    if "sr" in names:
        yield ResultObject("sr", build_sr(context, seg))
    if "sr_planar" in names:
        yield ResultObject("sr_planar", build_sr(context, None))
    if "cad_sr" in names:
        yield ResultObject("cad_sr", build_cad_sr(context))
    if "gsps" in names and context.segmented_nodules:
        yield ResultObject("gsps", build_gsps(context))
    series = context.make_series_arguments("pictures", 2)
    if "summary" in names:
        image = render_summary_image(
            findings, context.anatomy, context.read_pixels, context.revision
        )
        yield ResultObject("summary", build_capture(context, image, series, 1), image)
    for nodule, _ in context.segmented_nodules:
        if (name := get_capture_name(nodule)) in names:
            image = render_nodule_image(
                findings, nodule, context.anatomy, context.read_pixels, context.revision
            )
            yield ResultObject(
                name, build_capture(context, image, series, nodule.number + 1), image
            )
    if "rejection_note" in names:
        yield ResultObject("rejection_note", build_rejection_note(context))
