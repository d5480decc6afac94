"""What the product does to a new process: imports, compilation, settings and files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from agent.demo.phantom import Lesion
from tests.support.dicom.files import save_datasets
from tests.support.environment import ROOT
from tests.support.factories import (
    TWO_LESIONS,
    UPPER,
    make_annotation_sr,
    make_ct_series,
    make_phantom,
)

# pydicom would quote each of these in a warning.
INVALID_IDENTITY = {
    "PatientName": "Rarename" * 20,
    "PatientID": "Rare\x01id",
    "SpecificCharacterSet": "ISO IR 100",
}


@pytest.fixture(scope="module")
def host_program(tmp_path_factory):
    directory, phantom = tmp_path_factory.mktemp("host"), make_phantom(TWO_LESIONS)
    prior = make_ct_series(make_phantom([Lesion(UPPER, 7)]), 365, **INVALID_IDENTITY)
    images = make_ct_series(phantom, **INVALID_IDENTITY)
    save_datasets([*prior, *images, make_annotation_sr(images, phantom)], directory / "ct")
    command = [sys.executable, Path(__file__).with_name("host_program.py")]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout) | {"log": process.stderr}


def test_warm_up_leaves_nothing_to_compile_for_the_first_study(host_program):
    after_warm_up, after_study = host_program["signature_counts"]
    assert host_program["change"] == "growing"
    assert after_study == after_warm_up > 10


def test_library_leaves_the_host_programs_pydicom_settings_unchanged(host_program):
    initial, after_import, after_analysis = host_program["settings"]
    assert initial == after_import == after_analysis


def test_library_logs_no_patient_to_the_host_program(host_program):
    assert "Rare" not in host_program["log"] and "pydicom" not in host_program["log"]


def test_cli_import_loads_no_heavy_library():
    code = "import sys, agent.cli; print({'numpy', 'pydantic', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_command_leaves_the_database_as_one_file(node):
    node.configure().context.database.engine.dispose()
    command = [sys.executable, "-m", "agent", "pause", "PACS", *node.config_option]
    subprocess.run(command, check=True)
    assert [path.name for path in node.context.file_store.root.glob("ledger*")] == ["ledger.sqlite"]


def test_networks_run_without_telemetry(tmp_path):
    """With telemetry on, ONNX Runtime keeps a device ID and unsent events in the home directory."""
    code = "from cadcore.models import load_models; print(load_models().segmenter.identity)"
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT), "ORT_DISABLE_TELEMETRY": "0"}
    assert b"segmenter" in subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert not list(tmp_path.rglob("*onnxruntime*"))
