"""PostgreSQL's outages, URL parameters and node lock."""

import socket
import ssl
from contextlib import ExitStack

import pytest
from sqlalchemy import make_url, select, text
from sqlalchemy.exc import DBAPIError

from agent.db import database as database_module
from agent.db.database import Database
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS, describe_database_error
from agent.db.drivers.postgresql import build_connect_arguments
from agent.db.models import Instance
from agent.db.node_lock import DatabaseNodeLock
from agent.demo.archive import LOOPBACK
from cadcore.errors import InputError
from tests.support.factories import make_ct_series


def execute_statement(database, statement):
    with database.engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


def end_other_sessions(database):
    execute_statement(
        database,
        "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()",
    )


def test_read_only_database_keeps_instances_in_the_inbox(node, postgres):
    url = postgres.create_database()
    node.start(database_url=url)
    administrator = Database(postgres.create_database())
    setting = f"ALTER DATABASE {make_url(url).database} SET default_transaction_read_only = "
    execute_statement(administrator, setting + "on")
    end_other_sessions(Database(url))
    node.send(*make_ct_series()[:3])
    node.advance(10)
    file_store = node.context.file_store
    assert len(list(file_store.inbox.iterdir())) == 3 and not file_store.quarantine.exists()
    execute_statement(administrator, setting + "off")
    node.wait_until(lambda: len(node.query_rows(select(Instance.uid))) == 3, 60)


def test_too_many_connections_count_as_unavailable(postgres):
    url = make_url(postgres.create_database())
    execute_statement(Database(str(url)), "CREATE ROLE limited LOGIN CONNECTION LIMIT 0")
    with pytest.raises(DATABASE_UNAVAILABLE_ERRORS, match="SQLSTATE 53300"):
        execute_statement(Database(str(url.set(username="limited"))), "SELECT 1")


def test_shutdown_during_a_transaction_counts_as_unavailable(postgres):
    database = Database(postgres.create_database())
    with pytest.raises(DATABASE_UNAVAILABLE_ERRORS), database.write() as session:
        end_other_sessions(database)
        session.execute(text("SELECT 1"))
    assert execute_statement(database, "SELECT 1") == 1


def test_refused_data_is_no_outage_and_is_not_quoted(postgres):
    with pytest.raises(DBAPIError) as raised:
        execute_statement(Database(postgres.create_database()), "SELECT 'DOE^JANE'::int")
    assert not isinstance(raised.value, DATABASE_UNAVAILABLE_ERRORS)
    assert "DOE" not in describe_database_error(raised.value)


def test_write_times_out_on_a_held_lock(postgres, monkeypatch):
    monkeypatch.setattr(database_module, "_BUSY_TIMEOUT_SECONDS", 0.1)
    database = Database(postgres.create_database())
    with database.write(), pytest.raises(DATABASE_UNAVAILABLE_ERRORS, match="55P03"):
        ExitStack().enter_context(database.write())


def test_connection_times_out_on_a_silent_server():
    pytest.importorskip("pg8000", reason="needs the postgres extra")
    with socket.create_server((LOOPBACK, 0)) as server:
        url = f"postgresql://user@{LOOPBACK}:{server.getsockname()[1]}/name?connect_timeout=1"
        with pytest.raises(DATABASE_UNAVAILABLE_ERRORS, match="timed out"):
            execute_statement(Database(url), "SELECT 1")


def test_url_names_a_socket_directory(postgres):
    url = make_url(postgres.create_database())
    directory = execute_statement(Database(str(url)), "SHOW unix_socket_directories")
    database = Database(f"postgresql://perinode@/{url.database}?host={directory}&port={url.port}")
    assert execute_statement(database, "SELECT inet_client_addr() IS NULL")


def test_sslmode_require_refuses_a_server_without_tls(postgres):
    url = postgres.create_database()
    assert execute_statement(Database(f"{url}?sslmode=disable"), "SELECT 1") == 1
    with pytest.raises(DATABASE_UNAVAILABLE_ERRORS, match="SSL"):
        execute_statement(Database(f"{url}?sslmode=require"), "SELECT 1")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("require", (ssl.CERT_NONE, False)),
        ("verify-ca", (ssl.CERT_REQUIRED, False)),
        ("verify-full", (ssl.CERT_REQUIRED, True)),
    ],
)
def test_sslmode_verifies_as_libpq_does(mode, expected):
    arguments = build_connect_arguments(make_url(f"postgresql://user@host/name?sslmode={mode}"))
    context = arguments["ssl_context"]
    assert (context.verify_mode, context.check_hostname) == expected


@pytest.mark.parametrize("query", ["sslmode=strict", "ssl=true", "connect_timeout=soon"])
def test_invalid_url_parameter_is_named_without_the_password(query):
    with pytest.raises(InputError, match=query.split("=")[0]) as raised:
        build_connect_arguments(make_url(f"postgresql://user:secret@host/name?{query}"))
    assert "secret" not in str(raised.value)


def test_node_lock_refuses_a_second_node_until_released(node_on_each_backend):
    context = node_on_each_backend.configure().context
    first = DatabaseNodeLock(context.database)
    second = DatabaseNodeLock(Database(context.config.resolved_database_url))
    first.acquire()
    first.acquire()
    with pytest.raises(InputError, match="another node"):
        second.acquire()
    first.release()
    # The server ends the session a moment after its socket closes.
    if not context.database.is_sqlite:
        execute_statement(context.database, "SELECT pg_sleep(0.3)")
    second.acquire()
    second.release()


def test_node_lock_is_renewed_after_a_lost_session(postgres):
    database = Database(postgres.create_database())
    lock = DatabaseNodeLock(database)
    lock.acquire()
    end_other_sessions(database)
    with pytest.raises(DATABASE_UNAVAILABLE_ERRORS):
        lock.acquire()
    lock.acquire()
    with pytest.raises(InputError, match="another node"):
        DatabaseNodeLock(database).acquire()
    lock.release()
