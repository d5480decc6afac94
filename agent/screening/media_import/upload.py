"""Unpacks uploaded media into a scratch directory, where its CT images await a user's decision."""

import shutil
import zipfile
import zlib
from typing import IO

from agent.context import AppContext
from agent.dicom.header import Header, NotDicomError, check_object_size, may_be_dicom, read_header
from agent.dicom.lenient_parsing import lenient_parsing
from agent.network.dimse.storage_scp import to_incoming_object
from agent.runtime import limits
from cadcore.errors import InputError

_ZIP_SIGNATURE = b"PK\x03\x04"
# The DICOM preamble and the "DICM" prefix.
_PREFIX_BYTES = 132


class MediaUpload:
    """The CT images of one upload, by SOP Instance UID in `images`."""

    def __init__(self, context: AppContext) -> None:
        self._context, self.directory = context, context.file_store.create_scratch_directory()
        self.images: dict[str, Header] = {}
        self._file_count = self._byte_count = 0

    def discard(self) -> None:
        """Delete the scratch directory."""
        shutil.rmtree(self.directory, ignore_errors=True)

    @lenient_parsing
    def add(self, file: IO[bytes]) -> None:
        """Add a ZIP archive or a single file. Files that are not CT images are skipped."""
        size = file.seek(0, 2)
        file.seek(0)
        prefix = file.read(_PREFIX_BYTES)
        if not prefix.startswith(_ZIP_SIGNATURE) or may_be_dicom(prefix):
            self._add_to_totals(1, size)
            self._store_if_ct_image(prefix, file, size)
            return
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                # `zipfile` reads no more of a member than its declared `file_size`.
                self._add_to_totals(
                    len(members), sum(member_info.file_size for member_info in members)
                )
                for member_info in members:
                    if member_info.flag_bits & 1:
                        raise InputError("the ZIP has a password; unpack it, and upload the folder")
                    with archive.open(member_info) as member:
                        self._store_if_ct_image(
                            member.read(_PREFIX_BYTES), member, member_info.file_size
                        )
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError):
            raise InputError(
                "the ZIP is damaged or of an unusual kind; unpack it, and upload the folder"
            ) from None

    def _add_to_totals(self, file_count: int, byte_count: int) -> None:
        self._file_count, self._byte_count = (
            self._file_count + file_count,
            self._byte_count + byte_count,
        )
        if self._file_count > limits.MAX_MEDIA_FILES:
            raise InputError(
                f"the upload has {self._file_count:,} files, over the limit of {limits.MAX_MEDIA_FILES:,} files"
            )
        if self._byte_count > limits.MAX_UNPACKED_BYTES:
            raise InputError(
                f"the upload unpacks to over the limit of {limits.MAX_UNPACKED_BYTES >> 30} GiB"
            )

    def _store_if_ct_image(self, prefix: bytes, remainder: IO[bytes], size: int) -> None:
        if not may_be_dicom(prefix):
            return
        check_object_size(size)
        if self._context.is_low_on_disk:
            raise InputError("the node's disk is too full to accept an upload")
        path = self.directory / f"{len(self.images)}.dcm"
        has_dicom_prefix = prefix.endswith(b"DICM")
        with path.open("w+b") as file:
            file.write(prefix)
            shutil.copyfileobj(remainder, file)
            file.flush()
            try:
                header = read_header(path)
                if header.kind == "ct" and has_dicom_prefix:
                    to_incoming_object("", file)
            except InputError as error:
                # A damaged image is never skipped, because it may show the nodule.
                if has_dicom_prefix and not isinstance(error, NotDicomError):
                    raise InputError(
                        f"a DICOM file in the upload cannot be read: {error}"
                    ) from None
                return
        if header.kind == "ct":
            self.images.setdefault(header.sop_uid, header)
