"""A small synthetic programme for the web application, made by the node itself."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, timedelta

from agent.config import WebConfig
from agent.db import accounts
from agent.demo.archive import find_free_port, send_datasets
from agent.demo.phantom import ChestPhantom, Lesion
from agent.demo.runner import DemoEnvironment
from agent.demo.synthetic_dicom import build_annotation_sr, build_ct_series
from agent.screening.imports.importer import import_rows
from agent.tabular.rows import Row
from agent.web.server import run_web_server

_UPPER = (-88.0, -18.0, 62.0)
_LOWER = (92.0, 40.0, -48.0)
# For each patient, each scan: days ago, and its nodules. The last scan lacks a slice.
_PATIENTS: list[list[tuple[int, list[Lesion]]]] = [
    [(75, [Lesion(_UPPER, 18, spicules=16)])],
    [(540, [Lesion(_LOWER, 4.5)]), (170, [Lesion(_LOWER, 4.5), Lesion(_UPPER, 6.8)])],
    [(230, [Lesion(_LOWER, 7)])],
    [(320, [Lesion(_UPPER, 11, hu=-620)])],
    [(200, [Lesion(_UPPER, 15, hu=-600, core_mm=9)])],
    [(40, [Lesion(_LOWER, 8, hu=900)])],
    [(3, [])],
    [(1, [Lesion(_LOWER, 6)])],
]


def populate_screening_data(environment: DemoEnvironment) -> None:
    """Send the synthetic patients' studies to the node, and record events about them."""
    today, port = date.today(), environment.context.config.node.port
    studies = []
    for patient_number, scans in enumerate(_PATIENTS, 2):
        identity = {
            "PatientID": f"PHANTOM-{patient_number}",
            "PatientName": f"Synthetic^Phantom {patient_number}",
            "PatientBirthDate": f"{1948 + 2 * patient_number}0{patient_number}15",
            "PatientSex": "FM"[patient_number % 2],
        }
        for days, lesions in scans:
            chest = ChestPhantom(lesions, scale=0.7, vessel_seed=patient_number)
            images = build_ct_series(
                chest.scan(2.0, 0.8, seed=days), today - timedelta(days), **identity
            )
            if scans is _PATIENTS[-1]:
                del images[50]
            points = [chest.to_scan_position(lesion.position) for lesion in lesions]
            annotations = [build_annotation_sr(images, points)] if points else []
            send_datasets([*images, *annotations], port)
            studies.append(images[0].StudyInstanceUID)
    for study_uid in studies:
        environment.wait_for_result(study_uid)

    def format_days_ago(days: int) -> str:
        return str(today - timedelta(days))

    for kind, patient_number, cells in (
        ("final-categories", 2, {"lung_rads": "4B", "date": format_days_ago(75)}),
        ("final-categories", 5, {"lung_rads": "3", "date": format_days_ago(320)}),
        (
            "events",
            4,
            {"event": "contacted", "date": format_days_ago(9), "note": "Left a message."},
        ),
        ("events", 6, {"event": "referred", "date": format_days_ago(180)}),
        (
            "outcomes",
            6,
            {
                "diagnosis": "cancer",
                "method": "resection",
                "date": format_days_ago(120),
                "nodule": "1",
                "stage": "IA2",
            },
        ),
        (
            "risk-factors",
            2,
            {
                "phone": "555 0102",
                "referrer": "Chest clinic",
                "smoking": "current",
                "pack_years": "40",
            },
        ),
        (
            "risk-factors",
            4,
            {
                "phone": "555 0104",
                "smoking": "former",
                "quit_date": format_days_ago(6000),
                "pack_years": "25",
            },
        ),
        ("outcomes", 7, {"diagnosis": "benign", "method": "other", "date": format_days_ago(30)}),
        ("roster", 10, {"name": "Synthetic^Phantom 10", "birth_date": "1961-05-02"}),
    ):
        import_rows(
            environment.context,
            kind,
            [Row(1, {"patient_id": f"PHANTOM-{patient_number}", **cells})],
            "demo",
        )


@contextmanager
def serve_screening_demo(
    environment: DemoEnvironment, echo: Callable[[str], None]
) -> Iterator[None]:
    """Populate the database, and serve the web application with one account for each role."""
    echo(f"\nSending {len(_PATIENTS)} more synthetic patients.")
    populate_screening_data(environment)
    password, settings = secrets.token_urlsafe(12), WebConfig(port=find_free_port())
    with environment.context.database.write() as session:
        for role in accounts.ROLES:
            accounts.set_password(accounts.add_user(session, role, role), password)
    with run_web_server(environment.context, settings):
        echo(
            f"Open http://{settings.host}:{settings.port}/ and sign in as {' or '.join(accounts.ROLES)}."
        )
        echo(f"The password is {password}\nPress Ctrl-C to stop; nothing is kept.")
        yield
