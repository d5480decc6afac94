"""The address allowlist and the association limits, applied before a request is processed."""

import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pynetdicom.association import Association
from pynetdicom.transport import ThreadedAssociationServer

from agent.network.dimse.pynetdicom_patches import get_raw_socket

log = logging.getLogger(__name__)

ASSOCIATE_TIMEOUT_SECONDS = 5
_MAX_PENDING_PER_ADDRESS = 128
_CACHE_TTL_SECONDS = 60
IpNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network


@lru_cache(1024)
def _resolve_networks(name: str, _cache_period: int) -> list[IpNetwork]:
    try:
        addresses = (
            [name] if "/" in name else [info[4][0] for info in socket.getaddrinfo(name, None)]
        )
        return [ipaddress.ip_network(address, strict=False) for address in addresses]
    except (OSError, ValueError):
        log.warning("The address %r cannot be resolved", name)
        return []


def _get_cache_period() -> int:
    return int(time.monotonic() // _CACHE_TTL_SECONDS)


def is_address_allowed(allowlist: Iterable[str], address: str) -> bool:
    """Return whether `address` matches a host name, address or network in `allowlist`.

    Names are resolved once a minute, so many connections do not cause many DNS lookups.
    """
    client_ip = ipaddress.ip_address(address.removeprefix("::ffff:").split("%")[0])
    return any(
        client_ip in network
        for name in allowlist
        for network in _resolve_networks(name, _get_cache_period())
    )


@lru_cache(1024)
def _log_once(address: str, cause: str, _cache_period: int) -> None:
    log.warning("Closed a connection from %s: %s", address, cause)


def log_rejected_connection(address: str, cause: str) -> None:
    """Log a rejection at most once a minute for each `address` and `cause`."""
    _log_once(address, cause, _get_cache_period())


class AssociationLimiter:
    """Limits concurrent associations. One peer may use three quarters, so others can still connect."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._max_per_peer = max(1, 3 * max_count // 4)
        self._peer_names: dict[Association, str] = {}
        self._lock = threading.Lock()

    def try_acquire(self, association: Association, peer: str) -> bool:
        """Count `association` for `peer` until it ends. Return False if that would exceed a limit."""
        with self._lock:
            self._peer_names = {
                active: name
                for active, name in self._peer_names.items()
                if active.is_alive()
                and not (active.is_released or active.is_aborted or active.is_rejected)
            }
            peer_count = sum(name == peer for name in self._peer_names.values())
            if (
                is_available := len(self._peer_names) < self._max_count
                and peer_count < self._max_per_peer
            ):
                self._peer_names[association] = peer
            return is_available


class AllowlistServer(ThreadedAssociationServer):
    """Accepts connections from `addresses` only, and closes those that do not associate in time.

    A connection that has not requested an association does not count toward the association limit.
    """

    daemon_threads = True
    block_on_close = False
    # The default backlog of five drops connections when many senders start together.
    request_queue_size = 1024

    def __init__(
        self,
        *arguments: Any,
        addresses: Iterable[str],
        on_progress: Callable[[], None],
        **options: Any,
    ) -> None:
        self._addresses, self._on_progress = list(addresses), on_progress
        # The address and deadline of each connection that has not associated, oldest first.
        self._pending: dict[socket.socket, tuple[str, float]] = {}
        super().__init__(*arguments, **options)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Return whether the address is allowed, and start the connection's deadline if so."""
        address = client_address[0]
        if not is_address_allowed(self._addresses, address):
            log_rejected_connection(
                address, "the address is not in any peer's `host` or `addresses`"
            )
            return False
        pending_sockets = [
            connection
            for connection, (pending_address, _) in list(self._pending.items())
            if pending_address == address
        ]
        if len(pending_sockets) >= _MAX_PENDING_PER_ADDRESS:
            self._disconnect(
                pending_sockets[0],
                f"over {_MAX_PENDING_PER_ADDRESS} connections have not associated",
            )
        self._pending[request] = address, time.monotonic() + ASSOCIATE_TIMEOUT_SECONDS
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Wait for the first byte before starting pynetdicom's two threads, since those poll."""
        with suppress(OSError):
            request.settimeout(2 * ASSOCIATE_TIMEOUT_SECONDS)
            with socket.socket(fileno=socket.dup(request.fileno())) as raw_socket:
                raw_socket.settimeout(2 * ASSOCIATE_TIMEOUT_SECONDS)
                first_byte = raw_socket.recv(1, socket.MSG_PEEK)
            if first_byte and request in self._pending:
                super().finish_request(request, client_address)
                return
        self._pending.pop(request, None)
        self.shutdown_request(request)

    def mark_associated(self, association: Association) -> None:
        """Cancel the deadline of the connection that `association` uses."""
        self._pending.pop(get_raw_socket(association), None)

    def service_actions(self) -> None:
        """Report progress, and close the connections that are past their deadline."""
        self._on_progress()
        for request, (_, deadline) in list(self._pending.items()):
            if time.monotonic() < deadline:
                break
            self._disconnect(request, f"it did not associate within {ASSOCIATE_TIMEOUT_SECONDS} s")

    def _disconnect(self, request: socket.socket, cause: str) -> None:
        if (pending := self._pending.pop(request, None)) and request.fileno() >= 0:
            log_rejected_connection(pending[0], cause)
            # Bypass the TLS layer, which another thread may be using.
            with suppress(OSError):
                socket.socket.shutdown(request, socket.SHUT_RDWR)
