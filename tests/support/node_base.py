"""What the synchronous harness and the live node have in common: configuration and queries."""

import hashlib
import json
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from sqlalchemy import select

from agent.config import load_config
from agent.context import AppContext
from agent.db.database import MIGRATIONS_DIRECTORY, Database
from agent.db.models import Job, Study
from agent.db.studies import load_findings
from agent.demo.archive import LOOPBACK
from agent.pipeline.analysis.task_runner import run_task
from agent.storage.file_store import FileStore
from tests.support.caching import memoize_on_disk

ALL_ROLES = ["sender", "archive", "destination"]
NO_ARCHIVE = {"pacs": {"roles": ["sender", "destination"]}}
ACTIVE_JOB_STATES = ("queued", "measuring", "judging", "rendering", "drawing")


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_toml, value))}]"
    return json.dumps(value)


@cache
def get_schema_digest():
    """Return a digest of the migrations, as a key for cached databases."""
    paths = sorted(MIGRATIONS_DIRECTORY.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def get_empty_database():
    """Return the file mode and content of a database that the product has migrated."""

    def migrate_database():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "ledger.sqlite")
            database = Database(f"sqlite:///{path}")
            database.migrate(path.parent)
            database.engine.dispose()
            return path.stat().st_mode, path.read_bytes()

    return memoize_on_disk(migrate_database, "empty database", get_schema_digest())


class InProcessWorker:
    """Runs a worker's tasks in the calling thread."""

    def __init__(self, _settings):
        pass

    def run(self, task, *arguments):
        return run_task(task, *arguments)

    def prepare(self):
        pass

    close = prepare


class NodeBase:
    """A node's directory and configuration. Every setting that a test omits has the product's default.

    Subclasses provide `pacs`, `pacs_port`, `start`, `send` and `wait_until`.
    """

    def __init__(self, directory):
        self.directory, self.config_file = directory, directory / "perinode.toml"
        # Merged into the settings of every `configure`.
        self.base_settings = {"data_dir": "data"}
        # The first is closed when the node stops, and the second when the test ends.
        self.running, self.resources = ExitStack(), ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.resources:
            self.stop()

    def write_config(self, pacs=None, peers=(), **sections):
        """Write the configuration file. `pacs` overrides the first peer's keys."""
        default_peer = {"ae_title": "PACS", "host": LOOPBACK, "port": self.pacs_port}
        settings = {"peers": [default_peer | {"roles": ALL_ROLES} | (pacs or {}), *peers]}
        for name, value in (*self.base_settings.items(), *sections.items()):
            settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
        lines = (f"{name} = {format_toml(value)}\n" for name, value in settings.items())
        self.config_file.write_text("".join(lines))

    def configure(self, **settings):
        """Write the configuration file with `settings`, and open its database."""
        self.write_config(**settings)
        config = load_config(self.config_file)
        database_path = config.data_dir / "ledger.sqlite"
        if (
            config.resolved_database_url == f"sqlite:///{database_path}"
            and not config.data_dir.exists()
        ):
            mode, content = get_empty_database()
            FileStore(config.data_dir)
            database_path.touch(mode)
            database_path.write_bytes(content)
        self.context = AppContext.open(config)
        self.resources.callback(self.context.database.engine.dispose)
        return self

    @property
    def config_option(self):
        return "--config", self.config_file

    def stop(self):
        self.running.close()

    def is_idle(self, delivered=True):
        """Whether the inbox is empty and no job is active. Deliveries count if `delivered`."""
        states = (*ACTIVE_JOB_STATES, "pending") if delivered else ACTIVE_JOB_STATES
        if any(self.context.file_store.inbox.glob("*.dcm")):
            return False
        # A backfill job stays queued until the backfill hours.
        query = select(Job.id).where(Job.state.in_(states), Job.kind != "backfill")
        return not self.query_rows(query)

    def wait_until_idle(self, delivered=True):
        self.wait_until(lambda: self.is_idle(delivered))

    def wait_for_findings(self, images, delivered=True):
        """Wait until the node is idle, and return the findings of the study of `images`, or None."""
        self.wait_until_idle(delivered)
        return load_findings(self.get_study(images))

    def analyze(self, images, *annotations):
        self.send(*images, *annotations)
        return self.wait_for_findings(images)

    def get_study(self, images):
        with self.context.database.read() as session:
            study = session.scalar(select(Study).filter_by(uid=images[0].StudyInstanceUID))
            if study:
                session.refresh(study, ["findings", "patient", "jobs"])
            return study

    def query_rows(self, query):
        with self.context.database.read() as session:
            return session.scalars(query).all()

    def get_results(self, images, modality="SR"):
        """Return the node's objects of `modality` that the PACS holds in the study, oldest first."""
        expected = "Perinode", images[0].StudyInstanceUID, modality
        return [
            dataset
            for dataset in list(self.pacs.objects.values())
            if (dataset.Manufacturer, dataset.StudyInstanceUID, dataset.Modality) == expected
        ]
