"""Receives instances: writes each to disk before the acknowledgement, and indexes them in batches."""

import errno
import logging
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from pydicom.filereader import read_file_meta_info

from agent.context import AppContext
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.db.models import Origin
from agent.dicom.header import Header, check_object_size, read_header
from agent.network.dimse.storage_scp import PermissionRefusedError
from agent.network.interfaces import ArchivedSeries, IncomingObject, SendingPeer
from agent.pipeline.intake.indexing import ReceivedInstance, index_instances
from agent.pipeline.intake.retrieval_request import RetrievalRequest
from agent.runtime import clock
from agent.runtime.atomic_files import create_pending_file, make_directory
from agent.runtime.pluralize import format_count
from agent.storage.file_store import hash_uid
from cadcore.errors import InputError

log = logging.getLogger(__name__)

_BATCH_SIZE = 500
_CHUNK_BYTES = 1 << 20
_BURST_GAP_SECONDS = 0.03
_MAX_BURST_SECONDS = 1.0
_LATE_RESPONSE_SECONDS = 600
_FILE_NAME_PATTERN = re.compile(r"\d+-(live|backfill|prior)-(\w+\.dcm)")


def _is_caused_by_node(error: BaseException | None) -> bool:
    """Return whether the disk, the memory or the database caused `error`, however it was wrapped."""
    while error:
        # For a damaged file, pydicom raises `OSError` without a number, or seeks to a bad offset.
        is_disk_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_disk_error or isinstance(error, (MemoryError, *DATABASE_UNAVAILABLE_ERRORS)):
            return True
        error = error.__cause__ or error.__context__
    return False


class _Checksum:
    """CRC-32 of a data set. It excludes the file meta information, which names the sender."""

    value = 0

    def iter_chunks(self, received: IncomingObject) -> Iterator[bytes]:
        """Yield the bytes of `received`, while checking its size and updating `value`."""
        yield received.meta
        size = 0
        while chunk := received.data_set.read(_CHUNK_BYTES):
            check_object_size(size := size + len(chunk))
            self.value = zlib.crc32(chunk, self.value)
            yield chunk


class Inbox:
    """Queues received files in the inbox directory, so a locked database or a crash loses nothing."""

    def __init__(
        self,
        context: AppContext,
        is_drained: bool = True,
        create_executor: Callable[[int, str], Executor] = ThreadPoolExecutor,
    ) -> None:
        """Without `is_drained`, this inbox only accepts files, and the node's inbox indexes them.

        `create_executor` takes a thread count and a prefix for the threads' names.
        """
        self._context, self._is_drained = context, is_drained
        self._header_cache: dict[str, tuple[Header, str]] = {}
        # By Series Instance UID.
        self._requests: dict[str, RetrievalRequest] = {}
        self._request_lock = threading.Lock()
        self._drain_lock, self._accepted_at = threading.Lock(), 0.0
        # A header is read while the disk syncs its file.
        self._header_executor = create_executor(2, "header")

    @contextmanager
    def expect_series(self, series: ArchivedSeries, archive: str, origin: Origin) -> Iterator[None]:
        """Treat `series` as requested meanwhile, since not every archive names a move's originator."""
        with self._request_lock:
            self._requests = {
                uid: request
                for uid, request in self._requests.items()
                if request.active_count or request.expires_at > clock.get_time()
            }
            request = self._requests.get(series.uid)
            if not (request and request.active_count):
                request = RetrievalRequest(origin, archive, series.instance_count)
                self._requests[series.uid] = request
            request.started_count += 1
            request.active_count += 1
        has_succeeded = False
        try:
            yield
            has_succeeded = True
        finally:
            self._finish_request(request, has_succeeded)
            self.drain()

    def _finish_request(self, request: RetrievalRequest, has_succeeded: bool) -> None:
        """Release the deferred files of `request`, as responses if the retrieval accounts for them."""
        with self._drain_lock, self._request_lock:
            request.active_count -= 1
            names, request.deferred_names = request.deferred_names, []
            if not has_succeeded:
                # An archive that timed out may still send.
                request.expires_at = clock.get_time() + _LATE_RESPONSE_SECONDS
            elif not request.is_pushed:
                for name in names:
                    path = self._context.file_store.inbox / name
                    self._header_cache.pop(name, None)
                    # An erasure may have deleted it.
                    with suppress(FileNotFoundError):
                        path.replace(path.with_name(name.replace("live", request.origin)))

    def accept(
        self,
        received: IncomingObject,
        peer: SendingPeer,
        is_requested: bool,
        study_uid: str | None = None,
    ) -> str:
        """Store `received` durably, and return its Study Instance UID.

        `is_requested` marks the response to a retrieval. With `study_uid`, other studies are refused.
        """
        if self._context.is_low_on_disk:
            raise OSError(errno.ENOSPC, "free disk space is below storage.min_free_gb")
        checksum = _Checksum()
        with create_pending_file(
            self._context.file_store.inbox, checksum.iter_chunks(received)
        ) as pending_file:
            header_future = self._header_executor.submit(read_header, pending_file.path)
            pending_file.sync()
            header = header_future.result()
            pending_file.evict_from_page_cache()
            if study_uid not in (None, header.series.study_uid):
                raise InputError(
                    "the Study Instance UID of the object does not match study_uid in the request URL"
                )
            timestamp_ns = int(clock.get_time() * 1e6) * 1000
            suffix = f"{hash_uid(header.sop_uid)}{checksum.value:08x}.dcm"
            with self._request_lock:
                origin = self._resolve_origin(
                    header, peer, is_requested, f"{timestamp_ns}-live-{suffix}"
                )
            if header.kind == "own":
                return header.series.study_uid
            name = f"{timestamp_ns}-{origin}-{suffix}"
            if self._is_drained and len(self._header_cache) < 20 * _BATCH_SIZE:
                self._header_cache[name] = header, peer.ae_title
            try:
                pending_file.publish(name)
            except OSError:
                self._header_cache.pop(name, None)
                raise
        self._accepted_at = clock.get_monotonic_time()
        if origin == "live":
            self._context.transfers.record_arrival(header.series.study_uid)
        return header.series.study_uid

    def _resolve_origin(
        self, header: Header, peer: SendingPeer, is_requested: bool, live_name: str
    ) -> Origin:
        """Return the origin of an arrival. If only its retrieval's end can tell, defer `live_name`.

        A deferred file is live on disk, so a crash or a failed retrieval cannot lose a push.
        """
        request = self._requests.get(header.series.series_uid)
        if request and (request.active_count or request.expires_at > clock.get_time()):
            # Archives may send under another AE title.
            if "sender" not in peer.roles:
                return request.origin
            if request.active_count and peer.ae_title == request.archive:
                request.record_arrival(header.sop_uid, is_requested)
                if request.is_pushed:
                    request.deferred_names.clear()
                    return "live"
                if not is_requested and request.should_defer:
                    request.deferred_names.append(live_name)
                    return "live"
                return request.origin
            if is_requested:
                return request.origin
        if "sender" not in peer.roles and not (is_requested and "archive" in peer.roles):
            raise PermissionRefusedError(f"{peer.ae_title} does not have the role of sender")
        return "prior" if is_requested else "live"

    def drain_after_burst(self, on_progress: Callable[[], None]) -> None:
        """Wait for a pause in arrivals, and drain. One large batch slows a sender less than many small."""
        # Well within the debounce interval, or a study would seem complete while it still arrives.
        max_wait_seconds = min(
            _MAX_BURST_SECONDS, self._context.config.analysis.debounce_seconds / 2
        )
        deadline = clock.get_monotonic_time() + max_wait_seconds
        while (
            remaining_seconds := min(self._accepted_at + _BURST_GAP_SECONDS, deadline)
            - clock.get_monotonic_time()
        ) > 0:
            clock.sleep(remaining_seconds)
        self.drain(on_progress)

    def list_backlog(self) -> list[Path]:
        """Return the files that await indexing and are not deferred, oldest first."""
        paths = sorted(self._context.file_store.inbox.glob("*.dcm"))
        with self._request_lock:
            deferred_names = {
                name for request in self._requests.values() for name in request.deferred_names
            }
        return [path for path in paths if path.name not in deferred_names]

    def drain(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Index and remove every file in the inbox, and call `on_progress` after each batch."""
        with self._drain_lock:
            backlog = self.list_backlog()
            for start in range(0, len(backlog), _BATCH_SIZE):
                batch = backlog[start : start + _BATCH_SIZE]
                self._index_instances(
                    [instance for path in batch if (instance := self._read_instance(path))]
                )
                on_progress()
                for path in batch:
                    path.unlink(missing_ok=True)
                    self._header_cache.pop(path.name, None)

    def _index_instances(self, instances: list[ReceivedInstance]) -> None:
        """Index `instances`. A study that fails is quarantined, and blocks no other."""
        try:
            index_instances(self._context, instances)
        except Exception as error:
            if isinstance(error, OSError) or _is_caused_by_node(error):
                raise
            study_uids = dict.fromkeys(instance.header.series.study_uid for instance in instances)
            if len(study_uids) > 1:
                for uid in study_uids:
                    self._index_instances(
                        [
                            instance
                            for instance in instances
                            if instance.header.series.study_uid == uid
                        ]
                    )
            elif study_uids:
                self._quarantine_files(
                    [instance.inbox_path for instance in instances],
                    f"indexing failed ({type(error).__name__})",
                )

    def _quarantine_files(self, paths: list[Path], cause: str) -> None:
        directory = make_directory(self._context.file_store.quarantine)
        log.error(
            "Moved %s from the inbox to %s: %s", format_count(len(paths), "file"), directory, cause
        )
        for path in paths:
            path.replace(directory / path.name)

    def _read_instance(self, path: Path) -> ReceivedInstance | None:
        try:
            if (name_match := _FILE_NAME_PATTERN.fullmatch(path.name)) is None:
                raise InputError("its name is not one that the node writes")
            header, sender = self._header_cache.get(path.name) or (
                read_header(path),
                str(read_file_meta_info(path).get("SendingApplicationEntityTitle", "")),
            )
        except InputError as error:
            if _is_caused_by_node(error):
                raise OSError(errno.EIO, f"the inbox file {path.name} cannot be read") from error
            self._quarantine_files([path], str(error))
            return None
        origin: Origin = name_match[1]  # type: ignore[assignment]
        return ReceivedInstance(header.replace(path=Path(name_match[2])), path, sender, origin)
