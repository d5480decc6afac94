"""DICOMweb compared with DIMSE against one Orthanc, HL7 messages, and media uploads."""

import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
from sqlalchemy import select

from agent.db.models import AuditRecord, MessageRow
from agent.demo.archive import LOOPBACK, find_free_port
from agent.demo.synthetic_dicom import build_annotation_sr
from benchmarks.nodes import create_node_without_detector
from benchmarks.real_series import DEFAULT_NODULE_POSITION, DEFAULT_SERIES, copy_series
from benchmarks.timing import (
    IGNORE_ALL_RULE,
    PRIOR_CHEST,
    format_duration,
    make_full_series,
    time_call,
)
from tests.support.dicom.files import encode_file, save_datasets
from tests.support.environment import wait_until
from tests.support.peers.dicomweb import MULTIPART, encode_multipart
from tests.support.peers.orthanc import (
    find_dicomweb_plugin,
    run_orthanc,
    run_storescu,
    wrap_in_network_namespace,
)
from tests.support.screening.ehr import OTHER_PERSON, MllpEhr, make_adt_message
from tests.support.screening.media_import import attach_prior, make_zip_archive, upload_media
from tests.support.web_client import PASSWORD, add_users, post_form

_ROUND_COUNT = 3


def benchmark_round_trips(directory):
    """Yield round-trip times, measured in a network namespace that has only loopback."""
    command = wrap_in_network_namespace(sys.executable, "-m", __name__, directory)
    dimse, web = json.loads(subprocess.check_output(command))
    names = ("Query and retrieve a real prior", "The whole round trip, with the analysis")
    for name, dimse_seconds, web_seconds in zip(names, dimse, web, strict=True):
        yield (
            f"{name}, over DICOMweb",
            format_duration(web_seconds),
            f"DIMSE {format_duration(dimse_seconds)}; {web_seconds / dimse_seconds:.2f} times as long",
        )


def _time_round_trip(live_node, pacs, directory):
    """Return the seconds from an annotation's arrival to the retrieved prior, and to the findings."""
    prior, images = (
        copy_series(DEFAULT_SERIES, directory.name, days_ago=days) for days in (365, 0)
    )
    run_storescu(live_node.port, "PERINODE", save_datasets(images, directory / "now"))
    wait_until(
        lambda: (
            live_node.get_study(images)
            and live_node.get_study(images).findings_built_at
            and live_node.is_idle()
        )
    )
    run_storescu(pacs.port, "PACS", save_datasets(prior, directory / "prior"))
    start = time.time()
    live_node.send(build_annotation_sr(images, [DEFAULT_NODULE_POSITION]))
    assert len(live_node.wait_for_findings(images).priors) == 1
    fetched = select(AuditRecord.at).filter_by(
        action="fetched", study_id=live_node.get_study(prior).id
    )
    return live_node.query_rows(fetched)[0] - start, time.time() - start


def _measure_round_trips(directory):
    nodes = [create_node_without_detector(directory / name) for name in ("dimse", "web")]
    plugin = {"Plugins": [find_dicomweb_plugin()]}
    with ExitStack() as stack:
        pacs = stack.enter_context(
            run_orthanc(directory, nodes[0].pacs.port, nodes[0].port, **plugin)
        )
        web = {
            "ae_title": "WEB",
            "url": f"{pacs.url}/dicom-web",
            "roles": ["archive", "destination"],
        }
        for live_node, settings in zip(
            nodes, ({}, {"pacs": {"roles": ["sender"]}, "peers": [web]}), strict=True
        ):
            live_node.directory.mkdir()
            stack.enter_context(live_node.running)
            live_node.configure(**settings, analysis={"quiet_seconds": 1.5}).spawn()
            live_node.wait_until_listening()
        times = [
            [
                _time_round_trip(live_node, pacs, directory / f"{live_node.directory.name}-{run}")
                for live_node in nodes
            ]
            for run in range(_ROUND_COUNT + 1)
        ]
    return [
        [statistics.median(run[protocol][metric] for run in times[1:]) for metric in (0, 1)]
        for protocol in (0, 1)
    ]


def benchmark_inbound_protocols(directory):
    """Yield the durations of HL7 updates, STOW-RS and media import."""
    live_node, port = create_node_without_detector(directory), find_free_port()
    ehr = MllpEhr(live_node)
    with (
        live_node.running,
        httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=600) as client,
    ):
        receive_only = {"pacs": {"roles": ["sender"]}, "rules": [IGNORE_ALL_RULE]}
        live_node.configure(**ehr.settings, **receive_only, web={"port": port}).spawn()
        live_node.wait_until_listening()
        time.sleep(10)
        ehr.enroll_patient()
        for description, patient_id in (
            ("a followed patient", "PHANTOM-1"),
            ("an unknown patient", "X"),
        ):
            updates = [make_adt_message(patient_id=patient_id, f13=n) for n in range(1, 201)]
            duration = time_call(
                lambda sent=updates: ehr.send(*sent, validate=False), 1, warm_up=False
            )
            yield (
                f"An HL7 update about {description}, to its acknowledgement",
                format_duration(duration / 200),
                "",
            )
        token = {
            "Authorization": f"Bearer {add_users(live_node.context)['admin']}",
            "Content-Type": MULTIPART,
        }
        body, series = (
            encode_multipart(map(encode_file, make_full_series())),
            save_datasets(make_full_series(), directory / "ct"),
        )

        def post_stow():
            assert (
                client.post("/api/v1/dicom-web/studies", content=body, headers=token).status_code
                == 200
            )

        dimse_seconds = time_call(lambda: run_storescu(live_node.port, "PERINODE", series), 3)
        yield (
            "Receive 300 slices by STOW-RS",
            format_duration(time_call(post_stow, 3)),
            f"C-STORE {format_duration(dimse_seconds)}",
        )
        post_form(client, "/sign-in", name="admin", password=PASSWORD)
        ehr.send(make_adt_message(**OTHER_PERSON))
        message_id = live_node.query_rows(
            select(MessageRow.id).where(MessageRow.review_reason != "")
        )[0]
        yield (
            "Resolve a conflicting message",
            format_duration(time_call(lambda: post_form(client, f"/messages/{message_id}/settle"))),
            "",
        )
        prior = make_full_series(PRIOR_CHEST, 365)
        zip_archive = make_zip_archive(map(encode_file, prior))
        start = time.perf_counter()
        preview = upload_media(client, zip_archive)
        yield (
            "Upload a ZIP of 300 slices, to its preview",
            format_duration(time.perf_counter() - start),
            "",
        )
        yield (
            "Attach it as a prior",
            format_duration(
                time_call(lambda: attach_prior(client, preview, prior), 1, warm_up=False)
            ),
            "",
        )
        assert live_node.get_study(prior)


if __name__ == "__main__":
    print(json.dumps(_measure_round_trips(Path(sys.argv[1]))))
