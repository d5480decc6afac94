"""Work, entries, observations and evidence become rows of their own.

It is one transaction and moves no file, so a migration that is cut short leaves format 0002 whole.
"""

import base64
import hashlib
import io
import json
import math
import time
import zlib
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op

from agent.db.json_schemas import make_text_reason_json, upgrade_findings_to_v2

revision = "0003"
down_revision = "0002"

Json = dict[str, Any]
_BATCH = "upgrade from 0.2.0"
_CATEGORIES = "'0', '1', '2', '3', '4A', '4B', '4X'"
_ATTENTION = (
    "'contradicted', 'raised', 'unanalysed', 'unconfirmed', 'doubtful_prior', 'doubtful_date', 'other_patient', "
    "'awaiting_flags', 'refused', 'failed', 'unmatched', 'finds', 'held'"
)
_SIZES = (
    *("volume_mm3", "mass_mg", "long_axis_mm", "short_axis_mm"),
    *("mean_diameter_mm", "solid_core_mm", "mean_hu"),
)
_SAME_PLACE_MM = 5.0
_OLD_STUDY_COLUMNS = """version due_at deliver failures lookup_due_at lookup_failures hold_until
    priors_unchecked unusable_priors lookup_notes final_by released"""


def upgrade() -> None:
    _create_tables()
    _add_columns()
    old = sa.MetaData()
    old.reflect(op.get_bind())
    _Converter(old.tables, op.get_context().config.attributes["data_directory"]).convert()  # type: ignore[union-attr]
    _drop_and_constrain()


def _key() -> sa.Column[int]:
    return sa.Column("id", sa.Integer, primary_key=True)


def _owner(name: str, table: str, nullable: bool = False, index: bool = True) -> sa.Column[int]:
    key = sa.ForeignKey(f"{table}.id", ondelete="CASCADE")
    return sa.Column(name, sa.Integer, key, nullable=nullable, index=index)


def _columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    """A name that ends in a question mark may be null."""
    return [sa.Column(n.rstrip("?"), kind, nullable=n.endswith("?")) for n in names.split()]


def _where(condition: str) -> Json:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def _create_tables() -> None:
    op.create_table(
        "imports",
        _key(),
        *_columns(sa.Text, "batch kind digest author undone_by?"),
        *_columns(sa.Integer, "rows"),
        *_columns(sa.Double, "at"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "audit_subjects",
        *(sa.Column(name, sa.Integer, primary_key=True) for name in ("patient_id", "audit_id")),
    )
    op.create_table(
        "observations",
        _key(),
        _owner("nodule_id", "nodules"),
        _owner("study_id", "studies"),
        _owner("measured_for_id", "studies"),
        *_columns(sa.Text, "made_by presence"),
        *_columns(sa.Double, "x y z"),
        *_columns(sa.Integer, "volume_mm3?"),
        *_columns(sa.Double, " ".join(f"{name}?" for name in _SIZES[1:])),
        *_columns(sa.Boolean, "withdrawn"),
        *_columns(sa.JSON, "also_known_as"),
        *_columns(sa.Text, "details?"),
        sa.CheckConstraint("presence IN ('present', 'absent', 'unknown')", "presence"),
    )
    op.create_table(
        "evidence",
        _key(),
        _owner("study_id", "studies"),
        *_columns(sa.Text, "kind series_uid? file"),
        *_columns(sa.Double, "x? y? z?"),
        sa.CheckConstraint("kind IN ('lung_map', 'patch', 'search')", "kind"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "entries",
        _key(),
        _owner("patient_id", "patients", nullable=True),
        _owner("study_id", "studies", nullable=True),
        *_columns(sa.Text, "kind content author batch key?"),
        *_columns(sa.Date, "happened_on"),
        *_columns(sa.Double, "recorded_at"),
        *_columns(sa.Integer, "retracts?"),
        sa.UniqueConstraint("key"),
        sa.UniqueConstraint("retracts"),
        sa.CheckConstraint(
            "kind IN ('enrolment', 'risk_factors', 'details', 'event', 'outcome', 'demographics', 'outside_prior', "
            "'merge', 'final_category', "
            "'release', 'decision', 'nodule_interpretation', 'outline', 'flag', 'dismissal', 'match', "
            "'interpretation', 'purpose', 'scan_date', 'different_patient', 'retraction')",
            "kind",
        ),
        sa.CheckConstraint("(patient_id IS NULL) <> (study_id IS NULL)", "subject"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "import_parts", _key(), *_columns(sa.LargeBinary, "content"), sqlite_autoincrement=True
    )
    op.create_table(
        "messages",
        _key(),
        _owner("patient_id", "patients"),
        _owner("other_patient_id", "patients"),
        *_columns(sa.Text, "key sender text doubt"),
        *_columns(sa.Double, "at"),
        sa.UniqueConstraint("key"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_messages_doubtful", "messages", ["id"], **_where("doubt <> ''"))
    op.create_table(
        "attention",
        _key(),
        _owner("study_id", "studies"),
        *_columns(sa.Text, "kind"),
        *_columns(sa.Double, "since"),
        sa.UniqueConstraint("study_id", "kind"),
        sa.CheckConstraint(f"kind IN ({_ATTENTION})", "kind"),
    )
    op.create_table(
        "payloads",
        _key(),
        _owner("result_id", "results"),
        *_columns(sa.Text, "name media_type file sop_class? sop_uid? series_uid?"),
        sa.UniqueConstraint("sop_uid"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "work",
        _key(),
        _owner("study_id", "studies"),
        *_columns(sa.Text, "kind state error destination?"),
        *_columns(sa.Double, "due_at? deadline?"),
        *_columns(sa.Integer, "attempts priority version"),
        *_columns(sa.Boolean, "send"),
        _owner("payload_id", "payloads", nullable=True, index=False),
        sa.UniqueConstraint("payload_id", "destination"),
        sa.CheckConstraint(
            "kind = 'lookup' AND state IN ('idle', 'queued', 'retrying') OR "
            "kind = 'analysis' AND state IN ('idle', 'measuring', 'judging', 'rendering', 'failed') OR "
            "kind = 'history' AND state IN ('idle', 'drawing') OR "
            "kind = 'delivery' AND "
            "state IN ('held', 'pending', 'sent', 'committing', 'committed', 'superseded', 'dropped')",
            "state",
        ),
    )
    once, due = _where("kind <> 'delivery'"), _where("due_at IS NOT NULL")
    op.create_index("ix_work_once", "work", ["study_id", "kind"], unique=True, **once)
    op.create_index("ix_work_queue", "work", ["kind", "priority", "due_at"], **due)
    op.create_index("ix_work_deadline", "work", ["deadline"], **_where("deadline IS NOT NULL"))
    op.create_table(
        "backfill_tasks",
        _key(),
        *_columns(sa.Text, "kind value error"),
        *_columns(sa.Boolean, "send"),
        *_columns(sa.Integer, "failures"),
        sa.UniqueConstraint("kind", "value"),
        sa.CheckConstraint("kind IN ('day', 'patient', 'study')", "kind"),
    )


def _add_columns() -> None:
    for name in ("figures", "queue", "due_at", "lookup_due_at"):
        op.drop_index(f"ix_studies_{name}", "studies")
    for old, new in (
        ("lung_rads", "category_with_finds"),
        ("confirmed_lung_rads", "category"),
        ("final_lung_rads", "final_category"),
    ):
        op.execute(f"ALTER TABLE studies RENAME COLUMN {old} TO {new}")
    counts = (
        "confirmed_nodules",
        "unmatched_nodules",
        "unanalysed_marks",
        "foreign_objects",
        "unconfirmed_nodules",
    )
    switches = (
        "shows_no_lungs",
        "withdrawn",
        "has_doubtful_prior",
        "has_doubtful_date",
        "has_s",
        "signed",
    )
    for column in (
        *_columns(
            sa.Text,
            "ignored_because? prior_search? measured? refusal? provisional? after_work_up? "
            "guideline? ruled_purpose? scanner?",
        ),
        *_columns(sa.Double, "judged_at? worsened_at? slice_mm? ctdi_vol_mgy?"),
        *_columns(sa.Date, "next_ct_due? returned_on?"),
        *_columns(sa.Boolean, "returned?"),
        *_columns(sa.Integer, "days_to_cancer?"),
        *(sa.Column(name, sa.Integer, nullable=False, server_default="0") for name in counts),
        *(
            sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
            for name in switches
        ),
        sa.Column("fetched_series", sa.JSON, nullable=False, server_default="{}"),
    ):
        op.add_column("studies", column)
    # A study keeps the purpose under which it was reported.
    op.execute(
        "UPDATE studies SET ruled_purpose = purpose WHERE findings IS NOT NULL OR purpose <> 'screening'"
    )
    op.create_index("ix_studies_acquired", "studies", ["acquired"])
    op.create_index("ix_evidence_series_uid", "evidence", ["series_uid"])
    op.add_column("peers", sa.Column("paused_at", sa.Double))
    op.execute(f"UPDATE peers SET paused_at = {time.time()} WHERE paused")
    op.add_column("results", sa.Column("series_uid", sa.Text))
    op.add_column(
        "results", sa.Column("released", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.execute(
        "UPDATE results SET released = true WHERE study_id IN "
        "(SELECT id FROM studies WHERE released OR final_category IS NOT NULL)"
    )
    for column in (
        *_columns(sa.Date, "standing_changes_on? quit_date? last_contact? cancer_on? finding_due?"),
        *_columns(sa.Text, "smoking? phone? address? referrer? stage? histology? booking? exit?"),
        *_columns(sa.Text, "eligibility? eligibility_by?"),
        *_columns(sa.Integer, "from_study? from_entry? latest_study?"),
        *_columns(sa.JSON, "proven?"),
        *_columns(sa.Double, "priors_due_at?"),
        sa.Column("work_up", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        *(
            sa.Column(name, sa.Text, nullable=False, server_default="")
            for name in ("search_key", "eligibility_why", "why")
        ),
    ):
        op.add_column("patients", column)
    for table, names in (
        ("patients", "standing_changes_on referrer cancer_on eligibility_by priors_due_at"),
        ("audit", "at actor action"),
        ("entries", "batch"),
        ("imports", "digest"),
    ):
        for name in names.split():
            op.create_index(f"ix_{table}_{name}", table, [name])


def _drop_and_constrain() -> None:
    bind = op.get_bind()
    sqlite = bind.dialect.name == "sqlite"
    # SQLite adds a constraint by making the table anew, which forgets the numbers of erased rows.
    issued = bind.execute(sa.text("SELECT name, seq FROM sqlite_sequence")).all() if sqlite else []
    for table in ("deliveries", "result_objects", "reviews", "events", "outcomes", "wanted"):
        op.drop_table(table)
    never_reused = {"sqlite_autoincrement": True}
    with op.batch_alter_table("studies", table_kwargs=never_reused) as studies:
        for name in _OLD_STUDY_COLUMNS.split():
            studies.drop_column(name)
        states = "'waiting', 'awaiting_flags', 'done', 'refused', 'failed', 'ignored', 'prior'"
        studies.create_check_constraint("state", f"state IN ({states})")
        studies.create_check_constraint("origin", "origin IN ('live', 'backfill', 'prior')")
        for name in ("purpose", "ruled_purpose"):
            studies.create_check_constraint(
                name, f"{name} IN ('screening', 'incidental', 'ignore')"
            )
        for name in ("category", "category_with_finds", "final_category"):
            studies.create_check_constraint(name, f"{name} IN ({_CATEGORIES})")
    figures = """acquired patient_id purpose origin state category_with_finds category final_category
        first_result_at last_image_at"""
    op.create_index("ix_studies_figures", "studies", figures.split())
    returns = ["next_ct_due", "returned", "patient_id"]
    op.create_index("ix_studies_next_ct_due_returned_patient_id", "studies", returns)
    with op.batch_alter_table("patients", table_kwargs=never_reused) as patients:
        patients.create_check_constraint("sex", "sex IN ('female', 'male')")
        patients.create_check_constraint("attention", f"attention IN ({_ATTENTION})")
    with op.batch_alter_table("instances") as instances:
        instances.create_check_constraint(
            "kind", "kind IN ('ct', 'mark', 'rejection', 'own', 'other')"
        )
    with op.batch_alter_table("users") as users:
        users.create_check_constraint(
            "role", "role IN ('coordinator', 'radiologist', 'admin', 'sender')"
        )
    for table, column in (("nodules", "places"), ("results", "digest")):
        with op.batch_alter_table(table) as batch:
            batch.drop_column(column)
    for name, highest in issued:
        bind.execute(sa.text("DELETE FROM sqlite_sequence WHERE name = :name"), {"name": name})
        bind.execute(
            sa.text("INSERT INTO sqlite_sequence VALUES (:name, :seq)"),
            {"name": name, "seq": highest},
        )


def _stored(content: Json) -> str:
    return f'{{"version":1,"content":{json.dumps(content)}}}'


def _array(packed: str) -> Any:
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(packed))), allow_pickle=False)


class _Converter:
    def __init__(self, tables: Any, data_directory: Path) -> None:
        self._tables, self._data_directory, self._bind = tables, data_directory, op.get_bind()
        self._now = time.time()

    def convert(self) -> None:
        self._copy_queues()
        patients = self._tables["patients"]
        for number in self._bind.scalars(sa.select(patients.c.id).order_by(patients.c.id)).all():
            self._patient(self._rows("patients", id=number)[0])
        self._bind.execute(patients.update().values(standing_changes_on=date(1970, 1, 1)))

    def _rows(self, table: str, **equal: object) -> list[Any]:
        query = sa.select(self._tables[table]).filter_by(**equal)
        return list(self._bind.execute(query.order_by(*self._tables[table].primary_key)))

    def _insert(self, table: str, **values: object) -> Any:
        inserted: Any = self._bind.execute(self._tables[table].insert(), values)
        return inserted.inserted_primary_key[0]

    def _copy_queues(self) -> None:
        op.execute(
            """INSERT INTO payloads (id, result_id, name, media_type, file, sop_class, sop_uid, series_uid)
            SELECT id, result_id, name, 'application/dicom', file, sop_class, sop_uid, series_uid
            FROM result_objects"""
        )
        if self._bind.dialect.name != "sqlite":
            op.execute(
                "SELECT setval(pg_get_serial_sequence('payloads', 'id'), max(id)) FROM payloads"
            )
        op.execute(
            f"""INSERT INTO work (study_id, kind, state, error, destination, payload_id, attempts,
                priority, version, send, due_at, deadline)
            SELECT study_id, 'delivery', state, error, peer, object_id, failures, failures, 0, true,
                CASE WHEN state IN ('pending', 'committing') THEN next_at END,
                CASE WHEN state IN ('held', 'pending', 'committing') THEN {self._now + 3 * 86_400} END
            FROM deliveries ORDER BY id"""
        )
        op.execute(
            """INSERT INTO backfill_tasks (kind, value, error, send, failures)
            SELECT kind, value, error, send, failures FROM wanted ORDER BY id"""
        )

    def _patient(self, patient: Any) -> None:
        studies = {study.uid: study for study in self._rows("studies", patient_id=patient.id)}
        nodules = self._rows("nodules", patient_id=patient.id)
        trail = self._rows("audit", patient_id=patient.id)
        entries, observed = list(self._patient_entries(patient, trail)), set()
        for study in studies.values():
            findings = (
                upgrade_findings_to_v2(json.loads(study.findings)) if study.findings else None
            )
            self._study(study, findings)
            self._work(study)
            self._evidence(study)
            if findings:
                observed |= self._observations(study, findings, studies, nodules)
            entries += self._study_entries(study)
        for nodule in nodules:
            for uid, place in nodule.places.items():
                if uid in studies and (nodule.id, uid) not in observed:
                    self._observation(nodule.id, studies[uid], studies[uid], place, withdrawn=True)
        entries += self._reviews(patient, studies, nodules)
        for entry in sorted(entries, key=lambda entry: entry["recorded_at"]):
            self._insert("entries", **entry)

    def _study(self, study: Any, findings: Json | None) -> None:
        search = {
            "unchecked": make_text_reason_json(study.priors_unchecked),
            "unusable": [
                p | {"unusable": make_text_reason_json(p["unusable"])}
                for p in study.unusable_priors
            ],
            "notes": list(map(make_text_reason_json, study.lookup_notes)),
        }
        values: Json = {
            "ignored_because": (study.reason or "ignored") if study.state == "ignored" else None,
            "prior_search": _stored(search) if any(search.values()) else None,
        }
        if findings:
            nodules, provisional = findings["nodules"], findings["provisional"]
            values |= {
                "judged_at": self._now,
                "refusal": findings["refusal"],
                "provisional": provisional and _stored(provisional),
                "guideline": (findings["with_finds"] or {}).get("guideline"),
                "confirmed_nodules": sum(nodule["confirmed"] for nodule in nodules),
                "unmatched_nodules": sum(
                    any(s["presence"] == "unknown" and s["position_mm"] for s in nodule["history"])
                    for nodule in nodules
                ),
                "unanalysed_marks": len(findings["unanalysed"]),
            }
        table = self._tables["studies"]
        self._bind.execute(table.update().where(table.c.id == study.id).values(values))

    def _work(self, study: Any) -> None:
        day = study.acquired.toordinal() if study.acquired else 0
        common = {
            "study_id": study.id,
            "priority": (study.origin != "live") * 10**7 - day,
            "version": 0,
        }

        def add(kind: str, state: str, due_at: float | None, **values: object) -> None:
            deadline = due_at and self._now + 30 * 86_400
            values = {"error": "", "send": False, "due_at": due_at, "deadline": deadline} | values
            self._insert("work", kind=kind, state=state, **common, **values)

        owed = {"attempts": study.failures, "send": study.deliver}
        if study.due_at is not None:
            add("analysis", "measuring", study.due_at, **owed)
        elif study.state == "failed":
            add("analysis", "failed", None, error=study.reason, **owed)
        elif study.deliver:
            add("analysis", "idle", None, **owed)
        if study.lookup_due_at is not None:
            state = "retrying" if study.lookup_failures else "queued"
            add("lookup", state, study.lookup_due_at, attempts=study.lookup_failures)

    def _observations(
        self, study: Any, findings: Json, studies: Json, nodules: list[Any]
    ) -> set[tuple[int, str]]:
        ids, observed = {nodule.tracking_uid: nodule.id for nodule in nodules}, set()
        for nodule in findings["nodules"]:
            number = ids.get(nodule["tracking_uid"])
            for seen in nodule["history"] if number else ():
                if seen["position_mm"] and seen["study_uid"] in studies:
                    self._observation(
                        number,
                        studies[seen["study_uid"]],
                        study,
                        seen["position_mm"],
                        made_by=findings["models"]["outline"],
                        presence=seen["presence"],
                        **{name: (seen["measurement"] or {}).get(name) for name in _SIZES},
                    )
                    observed.add((number or 0, seen["study_uid"]))
            if number and nodule["drawn_by_reader"]:
                sizes = {name: nodule["measurement"][name] for name in _SIZES}
                self._observation(
                    number, study, study, nodule["position_mm"], made_by="reader", **sizes
                )
        return observed

    def _observation(
        self, nodule_id: object, study: Any, measured_for: Any, place: list[float], **values: object
    ) -> None:
        self._insert(
            "observations",
            nodule_id=nodule_id,
            study_id=study.id,
            measured_for_id=measured_for.id,
            also_known_as=[],
            **dict(zip("xyz", place, strict=True)),
            **{"made_by": "0.2.0", "presence": "present", "withdrawn": False} | values,
        )

    def _evidence(self, study: Any) -> None:
        """0.2.0 kept each series' files in a folder named by a hash of its slices."""
        name = hashlib.sha256(study.uid.encode()).hexdigest()[:32]
        kept = self._data_directory / "studies" / name[:2] / name[2:] / "kept"
        folders = sorted(kept.glob("*/"), key=lambda folder: folder.stat().st_mtime)
        series = self._series_by_hash(study) if folders else {}
        whole = [f for f in folders if f.name in series or f.name == study.fingerprint]
        # The others are of a series that was still arriving.
        for folder in folders:
            for file in sorted(folder.glob("*.json")):
                kind = {"lungs": "lung_map", "patch": "patch", "search": "search"}.get(
                    file.stem.split("-")[0]
                )
                if kind == "patch" or (kind and folder in (whole or folders[-1:])):
                    self._insert(
                        "evidence",
                        study_id=study.id,
                        kind=kind,
                        series_uid=series.get(folder.name),
                        file=file.relative_to(self._data_directory).as_posix(),
                        **(self._middle(file) if kind == "patch" else {}),
                    )

    @staticmethod
    def _middle(patch: Path) -> Json:
        grid = json.loads(patch.read_bytes())["scan"]["grid"]
        middle = _array(grid["origin"]) + (np.array(grid["shape"]) - 1) / 2 @ _array(grid["steps"])
        return dict(zip("xyz", middle.tolist(), strict=True))

    def _series_by_hash(self, study: Any) -> dict[str, str]:
        purged = zlib.decompress(study.purged_headers).decode() if study.purged_headers else ""
        lines = [
            *purged.split("\n"),
            *(row.header for row in self._rows("instances", study_id=study.id)),
        ]
        headers = {header["sop_uid"]: header for header in map(json.loads, filter(None, lines))}
        slices: dict[str, list[tuple[list[float], str]]] = {}
        for header in headers.values():
            for frame, (position, *_) in enumerate(header["planes"]):
                slices.setdefault(header["facts"]["series_uid"], []).append(
                    (position[2:], f"{header['sop_uid']} {header['path']} {frame}")
                )
        return {
            hashlib.sha256(" ".join(n for _, n in sorted(parts)).encode()).hexdigest()[:24]: uid
            for uid, parts in slices.items()
        }

    def _entry(self, author: str, at: float, kind: str, content: Json, **values: object) -> Json:
        return {
            "patient_id": None,
            "study_id": None,
            "kind": kind,
            "content": _stored({"kind": kind, **content}),
            "author": author,
            "happened_on": datetime.fromtimestamp(at).date(),
            "recorded_at": at,
            "batch": _BATCH,
            **values,
        }

    def _last(self, trail: list[Any], *actions: str) -> tuple[str, float]:
        """Who did this last, and when. Only the audit trail knows."""
        done = [(row.actor, row.at) for row in trail if row.action in actions]
        return done[-1] if done else ("unknown", self._now)

    def _patient_entries(self, patient: Any, trail: list[Any]) -> Iterator[Json]:
        whose = {"patient_id": patient.id}
        if patient.enrolled_on:
            person = {
                "id": patient.external_id,
                **{name: getattr(patient, name) for name in ("issuer", "name", "sex")},
                "birth_date": patient.birth_date and str(patient.birth_date),
            }
            content = {"person": person, "enrolled_on": str(patient.enrolled_on)}
            yield self._entry(*self._last(trail, "recorded roster"), "enrolment", content, **whose)
        factors = {n: getattr(patient, n) for n in ("pack_years", "family_history", "emphysema")}
        if known := {name: value for name, value in factors.items() if value is not None}:
            by = self._last(trail, "recorded risk-factors", "recorded roster")
            yield self._entry(*by, "risk_factors", {"values": known}, **whose)
        if patient.merged_into:
            content = {"into": patient.merged_into}
            yield self._entry(*self._last(trail, "merged"), "merge", content, **whose)
        for row in self._rows("events", **whose):
            content = {"event": row.kind, "note": row.note}
            yield self._entry(row.by, row.at, "event", content, happened_on=row.on, **whose)
        for row in self._rows("outcomes", **whose):
            content = {name: getattr(row, name) for name in ("diagnosis", "method", "tracking_uid")}
            _, at = self._last(trail, "recorded outcomes")
            yield self._entry(row.by, at, "outcome", content, happened_on=row.on, **whose)

    def _study_entries(self, study: Any) -> Iterator[Json]:
        if not (study.final_category or study.released):
            return
        # A merge moves a study, and leaves its audit lines under the record that it had.
        owners = {study.patient_id, study.filed_under}
        trail = [
            r for one in owners for r in self._rows("audit", patient_id=one, study_id=study.id)
        ]
        if study.final_category:
            _, at = self._last(trail, "set the final category")
            content = {"category": study.final_category}
            yield self._entry(study.final_by, at, "final_category", content, study_id=study.id)
        else:
            by = self._last(trail, "released", "set the final category")
            yield self._entry(*by, "release", {}, study_id=study.id)

    def _reviews(self, patient: Any, studies: Json, nodules: list[Any]) -> list[Json]:
        """A decision was a flag at the nodule's place, and a corrected match two linked flags."""
        rows = [(r, s) for s in studies.values() for r in self._rows("reviews", study_id=s.id)]
        entries: list[tuple[Any, str, Json, Any]] = []
        numbers = [nodule.number for nodule in nodules]
        for row, study in sorted(rows, key=lambda pair: pair[0].at):
            flag = json.loads(row.flag)
            position, verdict = flag["position"], flag["verdict"]
            if flag["link"]:
                place = {
                    "study_uid": study.uid,
                    "position_mm": position,
                    "absent": verdict == "absent",
                }
                last, _, content, _ = entries[-1] if entries else (row, "", {}, None)
                if (
                    "places" in content
                    and content["tracking_uid"] == flag["link"]
                    and row.at - last.at < 1
                ):
                    content["places"].append(place)
                else:
                    entries.append(
                        (row, "match", {"tracking_uid": flag["link"], "places": [place]}, study)
                    )
            elif verdict == "nodule":
                entries.append((row, "flag", {"position_mm": position}, study))
            else:
                near = [
                    (math.dist(nodule.places[study.uid], position), nodule.tracking_uid)
                    for nodule in nodules
                    if study.uid in nodule.places
                ]
                distance, uid = min(near, default=(math.inf, ""))
                if distance > _SAME_PLACE_MM:
                    uid = f"2.25.{int(hashlib.sha256(f'{study.uid} {row.id}'.encode()).hexdigest()[:30], 16)}"
                    numbers.append(1 + max(numbers, default=0))
                    new = {"tracking_uid": uid, "number": numbers[-1], "places": {}}
                    nodule_id = self._insert("nodules", patient_id=patient.id, **new)
                    self._observation(nodule_id, study, study, position, withdrawn=True)
                content = {"tracking_uid": uid, "verdict": verdict.replace("rejected", "reject")}
                entries.append((row, "decision", content, study))
        return [
            self._entry(r.by, r.at, kind, content, study_id=s.id) for r, kind, content, s in entries
        ]
