"""Connects to PostgreSQL with pg8000, from a URL with libpq's parameters."""

import ssl
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event

from cadcore.errors import InputError

_DEFAULT_PORT = 5432
_CONNECT_TIMEOUT_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 600
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_URL_PARAMETERS = (
    *("application_name", "connect_timeout", "host", "password", "port", "unix_sock", "user"),
    *("sslcert", "sslkey", "sslmode", "sslrootcert"),
)
# The server ends the session of a machine that has lost power within a minute, and frees its locks.
_KEEPALIVE_SETTINGS = (
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3"
)


def create_postgresql_engine(url: URL, lock_timeout_seconds: float, **options: Any) -> Engine:
    """Return an engine whose connections have timeouts. `options` go to `create_engine`."""
    engine = create_engine(
        url.set(drivername="postgresql+pg8000", query={}),
        connect_args=build_connect_arguments(url),
        pool_pre_ping=True,
        **options,
    )

    @event.listens_for(engine, "do_connect")
    def open_connection(dialect: Any, _record: Any, arguments: Any, keywords: Any) -> Any:
        try:
            connection = dialect.connect(*arguments, **keywords)
            connection.autocommit = True
            connection.run(
                f"SET lock_timeout = {round(1000 * lock_timeout_seconds)}; {_KEEPALIVE_SETTINGS}"
            )
        except OSError as error:
            # pg8000 lets timeouts and TLS errors through, and SQLAlchemy wraps only a driver's own.
            raise dialect.loaded_dbapi.InterfaceError(str(error)) from error
        connection.autocommit = False
        _set_socket_timeout(connection, _RESPONSE_TIMEOUT_SECONDS)
        return connection

    return engine


def disable_timeouts(connection: Connection) -> None:
    """Let `connection` wait for any lock and any statement, as a migration must."""
    _set_socket_timeout(connection.connection.dbapi_connection, None)
    connection.exec_driver_sql("SET lock_timeout = 0")


def _set_socket_timeout(driver_connection: Any, seconds: float | None) -> None:
    """pg8000's one public timeout applies to connecting and to every response alike."""
    driver_connection._usock.settimeout(seconds)


def build_connect_arguments(url: URL) -> dict[str, Any]:
    """Translate the query of `url`, and a host that is a socket directory, for `pg8000.connect`."""
    query = {name: values[-1] for name, values in url.normalized_query.items()}
    if unknown_names := sorted(query.keys() - _URL_PARAMETERS):
        raise InputError(
            f"`database_url` has the parameter {unknown_names[0]!r}; "
            f"allowed are {', '.join(sorted(_URL_PARAMETERS))}"
        )
    for name in ("port", "connect_timeout"):
        if not query.get(name, "1").isdecimal():
            raise InputError(f"`database_url` has {name}={query[name]!r}; expected a whole number")
    host = query.get("host") or url.host or "localhost"
    port = int(query.get("port") or url.port or _DEFAULT_PORT)
    arguments: dict[str, Any] = {
        "application_name": query.get("application_name", "perinode"),
        "timeout": int(query.get("connect_timeout", _CONNECT_TIMEOUT_SECONDS)) or None,
        **{name: query[name] for name in ("user", "password") if name in query},
    }
    if not (url.username or "user" in query):
        raise InputError("`database_url` names no user; write postgresql://user@host/database")
    if "unix_sock" in query or host.startswith("/"):
        return arguments | {"unix_sock": query.get("unix_sock", f"{host}/.s.PGSQL.{port}")}
    return arguments | {"host": host, "port": port, "ssl_context": _build_ssl_context(query)}


def _build_ssl_context(query: dict[str, str]) -> ssl.SSLContext | bool | None:
    """Return pg8000's `ssl_context`: False for no TLS, None for TLS if offered, or a context."""
    mode = query.get("sslmode", "prefer")
    if mode not in _SSL_MODES:
        raise InputError(
            f"`database_url` has sslmode={mode!r}; allowed are {', '.join(_SSL_MODES)}"
        )
    if mode == "disable":
        return False
    if mode in ("allow", "prefer") and "sslcert" not in query:
        return None
    authority = query.get("sslrootcert")
    try:
        context = ssl.create_default_context(cafile=None if authority == "system" else authority)
        if "sslcert" in query:
            context.load_cert_chain(query["sslcert"], query.get("sslkey"))
    except OSError as error:
        raise InputError(
            f"sslrootcert, sslcert or sslkey of `database_url` cannot be loaded: {error.strerror}"
        ) from None
    # A hospital's own authority often lacks the extensions that Python 3.13 demands.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = mode == "verify-full"
    # As in libpq, `require` verifies the certificate if an authority is given.
    if not (mode.startswith("verify") or authority):
        context.verify_mode = ssl.CERT_NONE
    return context
