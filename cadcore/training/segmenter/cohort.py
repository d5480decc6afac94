"""A cohort's segmented nodules, as the networks train on them."""

from collections.abc import Sequence

import numpy as np

from cadcore.errors import InputError
from cadcore.training.cases import Case, ImageLoader, unpack_reader_masks
from cadcore.training.folds import assign_patient_folds
from cadcore.training.segmenter.samples import SegmentedCase

HELD_OUT_FOLD = 0


def get_held_out_mask(cases: Sequence[Case]) -> list[bool]:
    """Return whether each case is in HELD_OUT_FOLD."""
    return [
        fold == HELD_OUT_FOLD for fold in assign_patient_folds(case.patient_id for case in cases)
    ]


def select_training_cases(cases: Sequence[Case]) -> list[Case]:
    """Drop the fifth of the patients who are held out for `perinode evaluate`."""
    return [
        case
        for case, is_held_out in zip(cases, get_held_out_mask(cases), strict=True)
        if not is_held_out
    ]


def load_segmented_case(case: Case, load: ImageLoader) -> SegmentedCase:
    """Load a case's image and mask, with its readers' votes if it has any."""
    if case.mask is None:
        raise InputError("training a network needs a `mask` column")
    scan, mask = load(case.image), load(case.mask).voxels > 0
    if case.readers is None or not case.n_readers:
        return SegmentedCase(scan, mask, mask, mask)
    bits = load(case.readers)
    votes = np.mean([reader_mask.voxels for reader_mask in unpack_reader_masks(bits, case)], axis=0)
    return SegmentedCase(
        scan, mask, votes.astype(np.float16), bits.voxels > 0, min(case.n_readers, 3) / 3
    )
