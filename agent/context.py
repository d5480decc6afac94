"""The application context: a configuration with its database and file store opened."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import update

from agent.config import Config
from agent.db.database import Database, TransactionHooks
from agent.db.drivers.errors import DATABASE_UNAVAILABLE_ERRORS
from agent.db.models import Patient
from agent.db.patients import find_missing_issuers
from agent.network.transfer_tracker import TransferTracker
from agent.screening.follow_up.change_tracking import track_changes, update_changed_patients
from agent.screening.follow_up.projection import (
    find_expired_statuses,
    mark_status_failed,
    update_follow_up_statuses,
)
from agent.storage.file_store import FileStore

log = logging.getLogger(__name__)


def _make_hooks(config: Config) -> TransactionHooks:
    """Return the hooks by which each write updates the follow-up of the patients it changed."""
    return TransactionHooks(
        after_flush=track_changes, before_commit=partial(update_changed_patients, config=config)
    )


@dataclass(frozen=True, eq=False)
class AppContext:
    """The resources that the node, the web application and the commands share."""

    config: Config
    file_store: FileStore
    database: Database
    transfers: TransferTracker = field(default_factory=TransferTracker)

    @classmethod
    def open(cls, config: Config) -> "AppContext":
        """Open and migrate the data directory of `config`, and update what has become stale."""
        context = cls(
            config,
            FileStore(config.data_dir, config.erasure_key_file),
            Database(config.resolved_database_url, _make_hooks(config)),
        )
        context.database.migrate(context.file_store.root)
        context.update_expired_statuses()
        with context.database.read() as session:
            issuer_updates = find_missing_issuers(session, config)
        if issuer_updates:
            with context.database.write() as session:
                session.execute(update(Patient), issuer_updates)
        return context

    @property
    def is_low_on_disk(self) -> bool:
        """Whether the free space is below `storage.min_free_gb`."""
        return self.file_store.get_free_bytes() < self.config.storage.min_free_gb * 1e9

    def update_expired_statuses(self) -> None:
        """Recompute the follow-up statuses that the date or the eligibility criteria have changed."""
        with self.database.read() as session:
            expired_ids = find_expired_statuses(session, self.config)
        self._update_statuses(expired_ids)

    def _update_statuses(self, patient_ids: Sequence[int]) -> None:
        """Bisect on an error, so that a failing patient is marked for review and blocks no other."""
        try:
            self.database.write_in_batches(
                patient_ids,
                lambda session, batch: update_follow_up_statuses(session, batch, self.config),
            )
        except DATABASE_UNAVAILABLE_ERRORS:
            raise
        except Exception:
            if (half := len(patient_ids) // 2) > 0:
                self._update_statuses(patient_ids[:half])
                self._update_statuses(patient_ids[half:])
                return
            log.exception("Cannot compute the follow-up status of patient_id=%d", patient_ids[0])
            with self.database.write(run_hooks=False) as session:
                mark_status_failed(session, patient_ids[0], self.config)
