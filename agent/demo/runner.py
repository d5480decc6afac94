"""Runs the whole pipeline once, over real associations on loopback."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from sqlalchemy import select

from agent.config import Config, Hl7ListenerConfig
from agent.context import AppContext
from agent.db.models import Job, Study
from agent.db.studies import get_latest_result, load_findings
from agent.demo.archive import LOOPBACK, MemoryArchive, find_free_port, send_datasets
from agent.demo.phantom import ChestPhantom, Lesion
from agent.demo.synthetic_dicom import build_annotation_sr, build_ct_series
from agent.network.hl7.listener import run_mllp_listener
from agent.network.hl7.message import Message
from agent.operations.service import run_service
from cadcore.errors import InputError
from cadcore.findings import Findings

_STABLE = Lesion((-92, 38, -52), 4.6)
_GROUND_GLASS = Lesion((96, 34, 18), 13, hu=-620)
PRIOR_PHANTOM = ChestPhantom(
    [Lesion((-88, -18, 62), 8.5, spicules=14), _STABLE, _GROUND_GLASS],
    inflation=0.96,
    table_mm=(4, -6, -420),
)
CURRENT_PHANTOM = ChestPhantom(
    [Lesion((-88, -18, 62), 12.5, spicules=14), _STABLE, _GROUND_GLASS], table_mm=(0, 0, -150)
)
_RESULT_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class DemoEnvironment:
    """A running node with its embedded archive and reporting system."""

    context: AppContext
    archive: MemoryArchive
    # What the embedded reporting system has received.
    messages: list[Message]

    def wait_for_result(self, study_uid: str) -> Study:
        """Wait until the study has a result and no job is pending."""
        deadline = time.monotonic() + _RESULT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with self.context.database.read() as session:
                study = session.scalar(select(Study).filter_by(uid=study_uid))
                pending_job_id = session.scalar(select(Job.id).filter_by(state="pending").limit(1))
                if study and study.state == "failed":
                    raise InputError(f"the analysis failed: {study.reason}")
                if (
                    study
                    and study.findings_built_at
                    and not (study.has_pending_job("analysis") or pending_job_id)
                ):
                    return study
            time.sleep(0.1)
        raise InputError(f"the node gave no result in {_RESULT_TIMEOUT_SECONDS} s")


@contextmanager
def start_demo_environment() -> Iterator[DemoEnvironment]:
    """Run a node, an archive and an HL7 listener on loopback, with a temporary data directory."""
    port, messages = find_free_port(), list[Message]()
    listener_config = Hl7ListenerConfig(port=find_free_port(), addresses=(LOOPBACK,))
    with (
        TemporaryDirectory() as data_directory,
        MemoryArchive(port) as archive,
        run_mllp_listener(listener_config, None, messages.append),
    ):
        pacs = {"ae_title": archive.ae_title, "host": LOOPBACK, "port": archive.port}
        config = Config.model_validate(
            {
                "data_dir": data_directory,
                "node": {"port": port},
                "peers": [pacs | {"roles": ["sender", "archive", "destination"]}],
                "hl7": {
                    "destinations": [
                        {"name": "RIS", "host": LOOPBACK, "port": listener_config.port}
                    ]
                },
                "analysis": {"patience_seconds": 10},
                "storage": {"min_free_gb": 0},
            }
        )
        context = AppContext.open(config)
        with run_service(context):
            yield DemoEnvironment(context, archive, messages)


def run_demo(
    environment: DemoEnvironment, output_directory: Path, echo: Callable[[str], None]
) -> Findings:
    """Analyse a phantom with its prior, and save the result objects in `output_directory`."""
    echo(
        "Generating two 1 mm chest phantoms, a year apart. The scans are synthetic, not a patient's."
    )
    environment.archive.add(
        build_ct_series(PRIOR_PHANTOM.scan(pixel_mm=1.0, seed=1), date.today() - timedelta(365))
    )
    images = build_ct_series(CURRENT_PHANTOM.scan(seed=2), date.today())
    annotation_sr = build_annotation_sr(
        images,
        [CURRENT_PHANTOM.to_scan_position(lesion.position) for lesion in CURRENT_PHANTOM.lesions],
    )
    environment.archive.add(images)
    echo(
        f"Sending {len(images)} slices and {len(CURRENT_PHANTOM.lesions)} annotations to the node, "
        "which fetches the prior."
    )
    if any(send_datasets([*images, annotation_sr], environment.context.config.node.port)):
        raise InputError("the node refused an image")
    study = environment.wait_for_result(images[0].StudyInstanceUID)
    with environment.context.database.read() as session:
        result = get_latest_result(session, study)
        findings = load_findings(session.get_one(Study, study.id))
        objects = [payload for payload in result.payloads if payload.sop_uid] if result else []
    output_directory.mkdir(parents=True, exist_ok=True)
    for payload in objects:
        stored = environment.archive.objects[str(payload.sop_uid)]
        stored.save_as(output_directory / f"{payload.name}.dcm", enforce_file_format=True)
        if stored.Modality == "OT":
            Image.fromarray(stored.pixel_array).save(output_directory / f"{payload.name}.png")
    assert findings is not None
    return findings
