"""`perinode user`: the web application's accounts."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    get_operator_name,
    open_context,
    print_table,
)

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

app = typer.Typer(
    help="Manage the web application's accounts.", no_args_is_help=True, rich_markup_mode=None
)


class RoleChoice(StrEnum):
    """The values of an account's role."""

    coordinator = "coordinator"
    radiologist = "radiologist"
    admin = "admin"
    sender = "sender"


@contextmanager
def _open_audited_session(config_path: Path, action: str, name: str) -> Iterator["Session"]:
    """Yield a write session, and record `action` on the account `name` in the same transaction."""
    from agent.db.audit import record_audit

    with open_context(config_path).database.write() as session:
        yield session
        record_audit(session, get_operator_name(), action, detail=name)


def _read_password() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
    return sys.stdin.readline().rstrip("\r\n")


@app.command("add")
def add_user(
    name: str,
    role: Annotated[RoleChoice, typer.Option(case_sensitive=False)],
    password: Annotated[
        bool, typer.Option(help="Without one, only a token or the proxy signs in.")
    ] = True,
    config_path: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Add an account. The password is asked for, or read from standard input."""
    from agent.db import accounts

    secret = _read_password() if password else None
    with _open_audited_session(config_path, f"added {role.value}", name) as session:
        user = accounts.add_user(session, name, role.value)
        if secret is not None:
            accounts.set_password(user, secret)
    typer.echo(f"Added {user.name} as {role.value}.")


@app.command("password")
def change_password(name: str, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Set a new password, and sign the user out everywhere."""
    from agent.db import accounts

    secret = _read_password()
    with _open_audited_session(config_path, "set password", name) as session:
        accounts.set_password(accounts.get_user(session, name), secret)
    typer.echo("The password is changed.")


@app.command("role")
def change_role(name: str, role: RoleChoice, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Change an account's role."""
    from agent.db import accounts

    with _open_audited_session(config_path, f"made {role.value}", name) as session:
        accounts.get_user(session, name).role = role.value
    typer.echo(f"{name} is now {role.value}.")


@app.command("token")
def issue_token(name: str, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Print a new API token for an account. Its old one stops working."""
    from agent.db import accounts

    with _open_audited_session(config_path, "issued token", name) as session:
        token = accounts.create_token(accounts.get_user(session, name))
    typer.echo(token)


@app.command("remove")
def remove_user(name: str, config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """Remove an account and its token."""
    from agent.db import accounts

    with _open_audited_session(config_path, "removed user", name) as session:
        session.delete(accounts.get_user(session, name))
    typer.echo(f"Removed {name}.")


@app.command("list")
def list_users(config_path: ConfigOption = DEFAULT_CONFIG) -> None:
    """List the accounts."""
    from sqlalchemy import select

    from agent.db.models import User

    with open_context(config_path).database.read() as session:
        users = session.scalars(select(User).order_by(User.name))
        rows = [
            (
                user.name,
                user.role,
                *(
                    "yes" if credential else "no"
                    for credential in (user.password_hash, user.token_digest)
                ),
            )
            for user in users
        ]
    print_table(("Name", "Role", "Password", "Token"), rows)
