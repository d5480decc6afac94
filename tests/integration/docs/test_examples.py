"""The manual's examples run as they are written."""

import json
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from sqlalchemy import select

from agent.cohorts.images import write_image
from agent.config import Config, load_config
from agent.db.models import ArtifactRecord, NoduleRow, Patient, Study
from agent.operations.diagnostics import check_model_files
from cadcore.models import load_models
from tests.support.dicom.files import save_datasets
from tests.support.environment import TODAY
from tests.support.factories import TWO_LESIONS, UPPER, make_ct_series, make_phantom, make_sphere
from tests.support.manual import extract_commands, extract_examples
from tests.support.scenarios import analyze_annotated_study


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    """The examples find the node's `perinode.toml` there."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def readme_scan():
    offset = np.subtract((56.2, 86.4, -115.0), make_phantom().to_scan_position(UPPER))
    save_datasets(make_ct_series(make_phantom(table_mm=tuple(offset))), Path("ct"))


@pytest.fixture
def it_commands(tmp_path):
    """By name, with absolute paths moved into the test's directory."""
    return {
        words[0]: [re.sub("^/", f"{tmp_path}/", word) for word in words]
        for words in extract_commands("it.md")
    }


def test_readme_command_and_python_example_agree(readme_scan, cli, capsys):
    (arguments,) = extract_commands("README.md")
    assert "Lung-RADS 4A" in cli(*arguments)
    (nodule,) = json.loads(Path("results/findings.json").read_text())["nodules"]
    exec(extract_examples("README.md", "python")[0], {})
    assert capsys.readouterr().out == f"4A {[nodule['triage']]}\n"


def test_guidelines_python_example_runs(readme_scan, capsys):
    exec(extract_examples("guidelines.md", "python")[0], {})
    assert capsys.readouterr().out == "4X ('S',)\n"


def test_coordinator_commands_run(analyzed_study, cli):
    Path("roster.csv").write_text("patient_id\n1\n")
    outputs = [cli(*arguments) for arguments in extract_commands("coordinator.md")]
    assert [text.split()[0] for text in outputs] == [
        "1",
        "1",
        "Reverted",
        "Wrote",
        "Wrote",
        "Wrote",
    ]


def test_it_guide_has_only_the_commands_that_are_tested(it_commands):
    assert list(it_commands) == ["init", "check", "backup", "restore"]


def test_it_init_command_writes_a_valid_config(it_commands, cli, tmp_path):
    cli(*it_commands["init"])
    assert load_config(tmp_path / "etc/perinode/perinode.toml").node.host == "0.0.0.0"
    assert (tmp_path / "etc/perinode/erasure.key").stat().st_mode & 0o777 == 0o640


def test_it_check_command_passes(it_commands, live_node, cli):
    """It runs against loopback, and not against the guide's example address."""
    live_node.pacs.add(make_ct_series()[:10])
    live_node.start()
    output = cli(*it_commands["check"], *live_node.config_option)
    assert "ok      PACS retrieve" in output and "FAILED" not in output


def run_it_backup_command(node, cli, now):
    """Run the guide's command at the time `now`, with its `$(date +FORMAT)`. Return the tar file."""
    (words,) = (words for words in extract_commands("it.md") if words[0] == "backup")
    path = re.sub(r"\$\(date \+(.+)\)", lambda match: now.strftime(match[1]), words[-1])
    (node.directory / "backups").mkdir(exist_ok=True)
    cli(*words[:-1], output_path := node.directory / path.lstrip("/"), *node.config_option)
    return output_path


def test_it_backup_command_can_be_repeated(node, cli):
    node.configure()
    paths = [
        run_it_backup_command(node, cli, datetime(2030, 1, 1, 0, 0, second)) for second in (0, 1)
    ]
    assert sorted((node.directory / "backups").iterdir()) == paths


@pytest.mark.parametrize("index", [0, 1], ids=["restore", "rollback"])
def test_it_restore_command_restores_the_backup(node, analyzed_study, cli, tmp_path, index):
    run_it_backup_command(node, cli, datetime(2026, 1, 31, 18))
    node.stop()
    node.configure(data_dir="new")
    (tmp_path / "var/lib/perinode.old").mkdir(parents=True)
    words = [words for words in extract_commands("it.md") if words[0] == "restore"][index]
    arguments = [re.sub("^/", f"{tmp_path}/", word) for word in words]
    assert cli(*arguments, *node.config_option) == "Restored 1 study.\n"


def test_it_rollback_command_uses_no_option():
    """It runs on the earlier release, and 0.2.0's `restore` takes only a file."""
    *_, rollback = (words for words in extract_commands("it.md") if words[0] == "restore")
    assert not any(word.startswith("-") for word in rollback)


def copy_patient(context, study, copy_count):
    """Add patients P0, P1... with the findings and retained pixels of `study`."""
    columns = {
        key: getattr(study, key) for key in ("origin", "acquired", "findings", "findings_built_at")
    }
    for index in range(copy_count):
        with context.database.write() as session:
            session.add(patient := Patient(external_id=f"P{index}"))
            session.flush()
            copy = Study(
                uid=f"1.{index}", patient_id=patient.id, original_patient_id=patient.id, **columns
            )
            session.add(copy)
            session.flush()
            for table, owner_column, owner_id in (
                (NoduleRow, "patient_id", patient.id),
                (ArtifactRecord, "study_id", copy.id),
            ):
                query = select(table.__table__).filter_by(**{owner_column: 1})
                for row in session.execute(query).mappings().all():
                    session.add(table(**{**row, "id": None, owner_column: owner_id}))


def test_journey_through_the_training_guide(node, cli, tmp_path):
    images = node.start_from_snapshot(analyze_annotated_study, TWO_LESIONS)
    node.stop()
    copy_patient(node.context, node.get_study(images), 20)
    outcomes = [
        f"P{index},{nodule_number},{diagnosis},biopsy,{TODAY}"
        for index in range(20)
        for nodule_number, diagnosis in ((1, "cancer"), (2, "benign"))
    ]
    header = "patient_id,nodule,diagnosis,method,date"
    Path("outcomes.csv").write_text("\n".join([header, *outcomes]))
    cli("import", "outcomes", "outcomes.csv")
    write_image(make_sphere(9), Path("a.nrrd"))
    Path("cohort.csv").write_text("nodule_id,patient_id,image,x,y,z,label\na,1,a.nrrd,0,0,0,1\n")
    Path("reported.csv").write_text("exam_id,long_axis_mm\n1,9\n")
    rows = [f"{index},{index},{5 + index},{int(index % 3 == 2)}" for index in range(30)]
    Path("labelled.csv").write_text("\n".join(["patient_id,exam_id,long_axis_mm,cancer", *rows]))
    # The networks' commands take an hour as written. test_network_training.py runs a few steps.
    for arguments in extract_commands("training.md"):
        if not arguments[0].startswith("train-") and "network" not in arguments:
            # Searching forty patches twice, or a pool of processes, would double this test's time.
            options = ["--no-finder"] if arguments[:2] == ["evaluate", "ours/cohort.csv"] else []
            if "ours/cohort.csv" in arguments:
                options += ["--workers", 1]
            cli(*arguments, *options)
    expected_files = (
        *("risks.csv", "scores.csv", "masks/a.nii.gz", "features.csv"),
        *("report/report.html", "current/report.html", "candidate/report.html"),
    )
    assert all(Path(name).stat().st_size for name in expected_files)
    model = load_models(tmp_path / "model").risk
    assert model.label_basis == "outcomes"
    assert all(":" in entry for entry in set(model.patients) - set(load_models().risk.patients))
    check_model_files(Config(data_dir=tmp_path, analysis={"model": tmp_path / "model"}))
