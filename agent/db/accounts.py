"""Accounts, passwords and API tokens."""

import hashlib
import re
import secrets
from functools import cache
from typing import get_args

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from agent.db.models import User, UserRole
from cadcore.errors import InputError

# The roles of human users. A `sender` is a machine, whose token can only store images.
ROLES: tuple[str, ...] = tuple(role for role in get_args(UserRole) if role != "sender")
MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 256
_HASHER = PasswordHasher()


def find_user(session: Session, name: str) -> User | None:
    """Return the user called `name`, ignoring case, or None."""
    return session.scalar(select(User).filter_by(name=name.strip().lower()))


def get_user(session: Session, name: str) -> User:
    """Return the user called `name`, or raise `InputError`."""
    if (user := find_user(session, name)) is None:
        raise InputError(f"there is no user {name}")
    return user


def add_user(session: Session, name: str, role: str) -> User:
    """Create a user with no password or token. Raise `InputError` if `name` is invalid or taken."""
    if not re.fullmatch(r"[\w.@\\-]{1,100}", name):
        raise InputError(
            f"user name {name!r} must have 1 to 100 characters: letters, digits and . _ @ - only"
        )
    if find_user(session, name):
        raise InputError(f"the user {name} already exists")
    session.add(user := User(name=name.lower(), role=role))
    revoke_sessions(user)
    return user


def revoke_sessions(user: User) -> None:
    """End every web session of `user`."""
    user.session_key = secrets.token_hex(16)


def set_password(user: User, password: str) -> None:
    """Store the hash of `password`, and revoke the sessions of `user`."""
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise InputError(
            f"the password has {len(password)} characters; "
            f"it must have {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH}"
        )
    user.password_hash = _HASHER.hash(password)
    revoke_sessions(user)


@cache
def _get_dummy_hash() -> str:
    return _HASHER.hash(secrets.token_hex(16))


def verify_password(user: User | None, password: str) -> bool:
    """Return whether `password` is correct. It takes as long if `user` is None."""
    try:
        return _HASHER.verify(
            (user and user.password_hash) or _get_dummy_hash(), password[: MAX_PASSWORD_LENGTH + 1]
        )
    except VerificationError:
        return False


def create_token(user: User) -> str:
    """Return a new API token that replaces the previous one. Only its hash is stored."""
    token = secrets.token_urlsafe(32)
    user.token_digest = _hash_token(token)
    return token


def find_user_by_token(session: Session, token: str) -> User | None:
    """Return the user whose API token is `token`, or None."""
    return session.scalar(select(User).filter_by(token_digest=_hash_token(token)))


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
