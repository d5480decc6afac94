"""The one rule that assigns patients to folds."""

import hashlib
from collections.abc import Iterable

import numpy as np

from cadcore.base_model import Array

FOLD_COUNT = 5


def assign_patient_folds(patient_ids: Iterable[str], seed: int = 0) -> Array:
    """Return each patient's fold. It depends on the ID alone, so it is stable as a cohort grows."""
    digests = (hashlib.sha256(f"{seed}:{patient}".encode()).digest() for patient in patient_ids)
    return np.array([int.from_bytes(digest[:8]) % FOLD_COUNT for digest in digests], int)


def hash_patient_id(patient_id: str) -> str:
    """Hash an ID, so that a model can record its training patients without listing their IDs."""
    return hashlib.pbkdf2_hmac("sha256", patient_id.encode(), b"perinode", 200).hex()[:10]
