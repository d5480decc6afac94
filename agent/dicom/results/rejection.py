"""The IOCM rejection note, which asks an archive to hide the objects of superseded revisions."""

import highdicom as hd

from agent.dicom.results import codes
from agent.dicom.results.document import make_reference_datasets, make_source_arguments
from agent.dicom.results.source_images import ResultContext, replace_equipment
from agent.dicom.results.withdrawal import IMAGE_CLASSES


def build_rejection_note(context: ResultContext) -> hd.ko.KeyObjectSelectionDocument:
    """Return a key object selection that rejects `context.predecessors`, which must not be empty."""
    rejected = make_reference_datasets(context, context.predecessors)
    note = hd.ko.KeyObjectSelectionDocument(
        content=hd.ko.KeyObjectSelection(
            codes.make_dcm_code(113001, "Rejected for Quality Reasons"),
            rejected,
            description=f"Superseded by revision {context.revision}",
        ),
        **make_source_arguments(context, rejected),
        **context.make_series_arguments("withdrawal", 6),
    )
    note.ContinuityOfContent = "SEPARATE"
    for item in note.ContentSequence:
        if "ReferencedSOPSequence" in item:
            # TID 2010 gives a reference no concept name, but highdicom writes one.
            del item.ConceptNameCodeSequence
            # highdicom recognizes an image by Rows and Columns, which a reference lacks.
            if item.ReferencedSOPSequence[0].ReferencedSOPClassUID in IMAGE_CLASSES:
                item.ValueType = "IMAGE"
    replace_equipment(note, context.findings.models)
    return note
