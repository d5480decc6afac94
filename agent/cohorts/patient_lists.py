"""Keys the patient digests that a site's model stores, so that no ID can be guessed from the model.

An entry is `<key ID>:<HMAC of hash_patient_id's digest>`. One without a colon is that digest
itself, as in the shipped models, whose patients are public, and in those that 0.3.0 trained.
"""

import hmac
import logging
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from agent.runtime.key_files import create_key_file, read_key_file
from cadcore.models import SHIPPED_MODEL_DIRECTORY, load_models

log = logging.getLogger(__name__)

# Its value is the path of the key file. An empty one turns keying off, for a public cohort.
KEY_FILE_VARIABLE = "PERINODE_TRAINING_KEY_FILE"
_DEFAULT_KEY_FILE = "~/.config/perinode/training.key"


def _get_key_path() -> Path | None:
    name = os.environ.get(KEY_FILE_VARIABLE, _DEFAULT_KEY_FILE)
    try:
        return Path(name).expanduser() if name else None
    except RuntimeError:
        # This user has no home directory, and so no key.
        return Path(os.devnull)


def _compute_prefix(key: bytes) -> str:
    return f"{hmac.digest(key, b'key ID', 'sha256')[:4].hex()}:"


def _compute_entry(key: bytes, digest: str) -> str:
    return _compute_prefix(key) + hmac.digest(key, digest.encode(), "sha256")[:8].hex()


def _read_or_create_key(path: Path) -> bytes:
    """Return the key in `path`, or a temporary one, so that a finished training is never lost."""
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            create_key_file(path)
        if key := read_key_file(path):
            return key
    except OSError:
        pass
    log.warning(
        "%s cannot be created or read, so `evaluate` will not recognize this model's training "
        "patients. Set %s to a writable path.",
        path,
        KEY_FILE_VARIABLE,
    )
    return secrets.token_bytes(32)


def encode_patient_list(digests: Iterable[str], model_directory: Path) -> tuple[str, ...]:
    """Return the sorted entries that the model in `model_directory` stores for `digests`."""
    if (
        path := _get_key_path()
    ) is None or model_directory.resolve() == SHIPPED_MODEL_DIRECTORY.resolve():
        return tuple(sorted(digests))
    # A recalibrated model inherits these, and they must be recognized without the site's key.
    public_digests = set(load_models().risk.patients)
    key = _read_or_create_key(path)
    return tuple(
        sorted(
            digest if digest in public_digests else _compute_entry(key, digest)
            for digest in digests
        )
    )


class PatientList:
    """The stored `entries` of a model. `in` tests a digest from `hash_patient_id`."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = set(entries)
        keyed_entries = [entry for entry in self._entries if ":" in entry]
        self._key = read_key_file(_get_key_path()) if keyed_entries else None
        prefix = _compute_prefix(self._key) if self._key else ":"
        # Whether it can be told of every entry which patient it stands for.
        self.is_readable = all(entry.startswith(prefix) for entry in keyed_entries)
        if not self.is_readable:
            log.warning(
                "The model's training patients cannot be recognized without its key. "
                "If this cohort may include them, set %s to that key's file.",
                KEY_FILE_VARIABLE,
            )

    def __contains__(self, digest: str) -> bool:
        return digest in self._entries or bool(
            self._key and _compute_entry(self._key, digest) in self._entries
        )
