"""Reads the DICOM headers of files and directories."""

from collections.abc import Iterable
from pathlib import Path

from agent.dicom.header import Header, NotDicomError, read_header
from agent.dicom.lenient_parsing import lenient_parsing
from cadcore.errors import InputError


@lenient_parsing
def read_headers(paths: Iterable[Path]) -> list[Header]:
    """Return one header for each SOP Instance UID under `paths`, searching directories recursively.

    Files that are not DICOM are skipped. A damaged DICOM file raises `InputError`, since it may be a slice.
    """
    headers: dict[str, Header] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file != path and (file.name.startswith(".") or not file.is_file()):
                continue
            try:
                header = read_header(file)
            except NotDicomError as error:
                if file.suffix.lower() == ".dcm":
                    raise InputError(f"{file}: truncated, or {error}") from None
            except InputError as error:
                raise InputError(f"{file}: {error}") from None
            else:
                headers[header.sop_uid] = header
    return list(headers.values())
