"""Every page, API call and node command, with 5,000 and with 50,000 patients."""

import re
import time
import tracemalloc
from datetime import date, datetime, timedelta

import numpy as np
from sqlalchemy import insert, select

from agent.db import accounts
from agent.db.event_types import FinalCategorySet, Outcome
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.db.models import ArtifactRecord, AuditRecord, EventRecord, Job, Patient, Study
from agent.db.studies import load_findings
from agent.demo.synthetic_dicom import build_annotation_sr
from agent.jobs.queue import cancel_job
from agent.screening.exports.registry import stream_export
from agent.screening.follow_up.projection import update_follow_up_statuses
from agent.screening.review.service import compute_study_digest
from agent.web import stow
from benchmarks.nodes import create_node_without_detector
from benchmarks.timing import format_duration, time_call, time_command
from tests.support.factories import TWO_LESIONS, VESSEL, make_ct_series, make_phantom
from tests.support.web_client import PASSWORD, ROUTES, add_users, create_signed_in_client

PATIENT_COUNTS = (5000, 50_000)
STUDIES_PER_PATIENT = 4
# One patient in this many has an outcome, and is in an imported table.
OUTCOME_EVERY = 50
IMPORTED_EVERY = 5
SIGNED_EVERY = 2
CATEGORY_FRACTIONS = {"1": 0.4, "2": 0.48, "3": 0.07, "4A": 0.035, "4B": 0.015}


def _add_patients(context, findings, patient_ids):
    now, generator = datetime.now(), np.random.default_rng(patient_ids[0])
    patients = [
        {
            "id": n,
            "external_id": f"{n:08}",
            "name": f"Synthetic^{n}",
            "search_key": f"synthetic {n} {n:08}",
            "birth_date": date(1945 + n // 20 % 30, 1, 1),
        }
        for n in patient_ids
    ]
    done = {
        "origin": "live",
        "state": "done",
        "findings": FINDINGS_SCHEMA.dump(findings),
        "findings_built_at": 1,
        "priors_queried_at": 1,
        "guideline": "lung_rads",
        "lungs_covered": True,
    }
    studies = [
        {
            "uid": f"1.{n}.{year}",
            "patient_id": n,
            "original_patient_id": n,
            "acquired": now - timedelta(365 * year + n % 400),
            **dict.fromkeys(("category", "category_with_detections"), "2"),
            **done,
        }
        for n in patient_ids
        for year in range(STUDIES_PER_PATIENT)
    ]
    outcome_event = {
        "kind": "outcome",
        "payload": Outcome(diagnosis="cancer", method="biopsy", stage="IB"),
        "occurred_on": now.date(),
        "author": "admin",
        "batch": "",
    }
    audit_rows = [
        {"actor": "PACS", "action": "sent", "patient_id": s["patient_id"]} for s in studies
    ]
    with context.database.write() as session:
        session.execute(insert(Patient), patients)
        session.execute(insert(Study), studies)
        session.execute(
            insert(EventRecord),
            [{"patient_id": n, **outcome_event} for n in patient_ids[::OUTCOME_EVERY]],
        )
        session.execute(insert(AuditRecord), audit_rows)
        added = session.scalars(select(Study.id).where(Study.patient_id >= patient_ids[0])).all()
        session.execute(
            insert(Job), [{"study_id": n, "kind": "analysis", "state": "idle"} for n in added]
        )
        signed = [f"1.{n}.0" for n in patient_ids[::SIGNED_EVERY]]
        categories = generator.choice(
            list(CATEGORY_FRACTIONS), len(signed), p=[*CATEGORY_FRACTIONS.values()]
        )
        studies = session.scalars(select(Study.id).where(Study.uid.in_(signed))).all()
        finals = [
            {
                "kind": "final_category",
                "study_id": n,
                "payload": FinalCategorySet(category=str(item)),
            }
            for n, item in zip(studies, categories, strict=True)
        ]
        session.execute(insert(EventRecord), [outcome_event | final for final in finals])
        update_follow_up_statuses(session, patient_ids, context.config)
        patches = session.scalars(select(ArtifactRecord).filter_by(study_id=1, kind="patch")).all()
        latest = [f"1.{n}.0" for n in patient_ids[::OUTCOME_EVERY]]
        session.add_all(
            ArtifactRecord(
                study_id=study_id, kind="patch", file=item.file, x=item.x, y=item.y, z=item.z
            )
            for study_id in session.scalars(select(Study.id).where(Study.uid.in_(latest))).all()
            for item in patches
        )


def _make_roster(patient_count):
    return [
        f"{n:08}" for n in range(patient_count - patient_count // IMPORTED_EVERY, patient_count)
    ]


def _time_requests(live_node, token, study, patient_count):
    """Return the duration of each request, by route."""
    admin, radiologist = (
        create_signed_in_client(live_node.context, role) for role in ("admin", "radiologist")
    )
    admin.headers["Authorization"] = f"Bearer {token}"
    times = {}

    def time_route(route, method="GET", client=admin, runs=3, query="", **options):
        record_id = study.id if route.startswith("/studies") else study.patient_id
        path_defaults = {
            "number": record_id,
            **dict.fromkeys(("study_id", "patient_id", "import_id"), record_id),
            "nodule_number": 1,
            "scan_study_id": 3 - study.id,
            "plane": "axial",
            "index": 43,
        }
        url = route.format(study_uid=study.uid, **path_defaults | options.pop("path", {}))
        if "data" in options:
            page = client.get("/sign-in").text
            options["data"]["csrf_token"] = re.search(r'"csrf_token" value="([^"]+)"', page)[1]

        def send_request():
            assert client.request(method, url + query, **options).status_code < 400, route

        times[method, route, query] = time_call(send_request, runs, warm_up=runs > 1)

    for route in ROUTES:
        if route.methods == {"GET"} and not route.path.endswith(("{extension}", ".csv")):
            time_route(route.path)
    for query in (
        "view=later&page=50",
        "view=all&sort=name",
        "view=all&sort=contact&eligibility=unknown",
        *(f"view=all&figure={name}" for name in ("screened", "not-returned", "cancer")),
    ):
        time_route("/", query=f"?{query}")
    time_route("/audit", query="?patient=7")
    time_route("/audit", query="?user=PACS&action=sent&until=2020-01-01")
    time_route("/audit", "POST", data={"patient": "00000007"})
    time_route("/audit.csv", query="?patient=7")
    selected = {"patient": list(range(2, 52))}
    time_route("/contacts", "POST", data=dict(selected))
    time_route("/letters", "POST", data={"letter": "reminder", **selected})
    time_route(
        "/api/v1/exports/{by}.{extension}", runs=1, path={"by": "nodules", "extension": "csv"}
    )
    time_route("/data/export", "POST", runs=1, data={"by": "examinations", "format": "xlsx"})
    time_route("/search", "POST", data={"search": "synth 4711"})
    time_route("/patients/{patient_id}/pdf", "POST", data={})
    time_route(
        "/patients/{patient_id}/facts/{kind}",
        "POST",
        path={"kind": "events"},
        data={"event": "contacted"},
    )
    last = max(live_node.query_rows(select(EventRecord.id).filter_by(patient_id=study.patient_id)))
    time_route(
        "/patients/{patient_id}/undo", "POST", runs=1, data={"undoes": last, "why": "a slip"}
    )
    time_route("/data/imports/{import_id}/undo", "POST", runs=1, data={"why": "a slip"})
    second_import = {"path": {"number": 2}, "json": {"reason": "a slip"}}
    time_route("/api/v1/imports/{number}/undo", "POST", runs=1, **second_import)
    table = {"table": "\n".join(["patient_id", *_make_roster(patient_count)]).encode()}
    time_route("/data/import", "POST", runs=1, data={"kind": "roster"}, files=table)
    rows = [{"patient_id": name, "pack_years": 30} for name in _make_roster(patient_count)]
    time_route("/api/v1/facts/{kind}", "POST", runs=1, path={"kind": "risk-factors"}, json=rows)

    # These two are refused while an analysis is due, and no node runs here.
    content_hash = {"seen": compute_study_digest(study)}
    for action, form in {
        "nodules/{nodule_number}/outline": {"how": "tighter"},
        "sign": {"category": "3"},
    }.items():
        with live_node.context.database.write() as session:
            cancel_job(session.get(Study, study.id), "analysis")
        time_route(
            f"/studies/{{study_id}}/{action}", "POST", radiologist, 1, data=form | content_hash
        )
    (annotation,) = load_findings(study).unanalysed
    position = dict(zip("xyz", annotation.marked_at_mm, strict=True))
    time_route(
        "/studies/{study_id}/marks",
        "POST",
        radiologist,
        1,
        data={"decision": "reject", "other": study.id, **position},
    )
    for action, form in {
        "flags": position,
        "nodules/{nodule_number}": {"decision": "accept"},
        "nodules/{nodule_number}/match": {"other": 3 - study.id, **position},
        "interpretation": {"significant_finding": "Aortic aneurysm"},
        "nodules/{nodule_number}/interpretation": {"infection": "true"},
        "purpose": {"purpose": "screening"},
        "date": {"day": study.acquired.date()},
    }.items():
        time_route(f"/studies/{{study_id}}/{action}", "POST", radiologist, data=form)
    decision = {
        "event_id": live_node.query_rows(
            select(EventRecord.id).filter_by(study_id=study.id, kind="flag")
        )[0]
    }
    time_route(
        "/studies/{study_id}/undo/{event_id}", "POST", radiologist, 1, path=decision, data={}
    )
    time_route("/admin/timeline", "POST", data={"accession": f"#{study.id}"})
    time_route("/admin/test", "POST", runs=1, data={"peer": "PACS"})
    time_route("/admin/work", "POST", data={"action": "resume", "peer": "PACS"})
    time_route("/admin/backfill", "POST", data={"cancel": "true"})
    time_route(
        "/admin/users",
        "POST",
        data={"action": "password", "name": "coordinator", "password": PASSWORD},
    )
    time_route("/sign-in", "POST", runs=1, data={"name": "admin", "password": PASSWORD})
    time_route("/sign-out", "POST", radiologist, 1, data={})
    # It needs an ambiguous prior, and then does the same as `merge`, which is timed below.
    untimed = {("POST", "/studies/{study_id}/records")}
    # It needs an HL7 message that awaits confirmation, which this benchmark does not send.
    untimed.add(("POST", "/messages/{message_id}/confirm"))
    # The `protocols` benchmark times these.
    untimed |= {
        ("POST", path)
        for path in (
            stow.STOW_PATH,
            stow.STOW_PATH + "/{study_uid}",
            "/messages/{message_id}/settle",
        )
    } | {("POST", f"/patients/{{patient_id}}/{name}") for name in ("disc", "priors")}
    assert {key[:2] for key in times} | untimed == {
        (*route.methods, route.path) for route in ROUTES
    }
    return {f"`{method} {route}{query}`": t for (method, route, query), t in times.items()}


def _time_commands(live_node, patient_count):
    directory = live_node.directory / str(patient_count)
    directory.mkdir()
    (directory / "roster.csv").write_text("\n".join(["patient_id", *_make_roster(patient_count)]))
    lines = f"""
        init --config new.toml
        check
        status
        jobs
        quality
        resend 1
        drop PACS
        retry
        pause PACS
        resume PACS
        backfill --patients roster.csv
        backfill --cancel
        import roster roster.csv
        undo-import 3 --reason slip
        letter-templates --out letters
        export --by nodules --out nodules.csv
        report PHANTOM-1 --out history.pdf
        cohort --out cohort
        audit
        merge 00000010 00000011
        unmerge 00000010
        erase {patient_count:08} --yes
        user add new --role admin
        user password new
        user role new coordinator
        user token new
        user list
        user remove new
        backup --out backup.tar
        restore backup.tar --config new.toml
        reprocess --all"""
    times = {}
    for arguments in map(str.split, lines.strip().splitlines()):
        name = arguments[:2] if arguments[0] in ("user", "backfill", "reprocess") else arguments[:1]
        # `status` exits with 1, since no node is running.
        options = {
            "cwd": directory,
            "config": live_node.config_file,
            "check": arguments != ["status"],
        }
        times[f"`perinode {' '.join(name)}`"] = time_command(*arguments, input=PASSWORD, **options)
    return times


def _time_startup(live_node):
    start = time.perf_counter()
    live_node.spawn()
    live_node.wait_until_listening()
    duration = time.perf_counter() - start
    live_node.stop()
    (live_node.directory / "node.log").unlink()
    return {"`perinode serve`, until it listens": duration}


def _measure_export_memory(context):
    tracemalloc.start()
    sum(map(len, stream_export(context, "examinations", "csv", None, None, "benchmark")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.0f} MB"


def benchmark_screening(directory):
    """Yield the durations of requests and commands, and an export's memory, at each patient count."""
    requests, commands, memory = [], [], []
    for patient_count in PATIENT_COUNTS:
        (directory / str(patient_count)).mkdir()
        live_node = create_node_without_detector(directory / str(patient_count))
        with live_node.resources, live_node.running:
            live_node.pacs.add(make_ct_series(make_phantom(TWO_LESIONS), 365))
            images = make_ct_series(make_phantom(TWO_LESIONS))
            # The annotation on a vessel is rejected, and awaits a radiologist.
            points = [
                *(make_phantom().to_scan_position(lesion.position) for lesion in TWO_LESIONS),
                VESSEL,
            ]
            findings = live_node.start().analyze(images, build_annotation_sr(images, points))
            live_node.stop()
            single = findings.replace(nodules=findings.nodules[:1], unanalysed=())
            for first in range(2, patient_count + 2, 1000):
                _add_patients(live_node.context, single, range(first, first + 1000))
            token = add_users(live_node.context)["admin"]
            with live_node.context.database.write() as session:
                # The tests' users have a cheaper hash than a real one.
                accounts.set_password(accounts.get_user(session, "admin"), PASSWORD)
            start = _time_startup(live_node)
            requests.append(
                _time_requests(live_node, token, live_node.get_study(images), patient_count)
            )
            memory.append(_measure_export_memory(live_node.context))
            commands.append(start | _time_commands(live_node, patient_count))
    yield from _format_rows("page or call", *requests)
    yield from _format_rows("command", *commands)
    yield "An export's peak allocation", *memory


def _format_rows(kind, small, large):
    """Yield the operations that scale with the patient count, and the slowest other one. Print all."""
    scaling = [name for name in small if large[name] > max(2 * small[name], 0.1)]
    for name in small:
        print(name, format_duration(small[name]), format_duration(large[name]))
    for name in scaling:
        yield name, format_duration(small[name]), format_duration(large[name])
    constant = small.keys() - scaling
    slowest = max(constant, key=large.get)
    yield (
        f"Slowest other {kind} of {len(constant)}: {slowest}",
        format_duration(small[slowest]),
        format_duration(large[slowest]),
    )
