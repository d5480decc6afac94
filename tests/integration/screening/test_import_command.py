"""`perinode import`."""

import pytest
from sqlalchemy import select

from agent.db.models import Patient

ROSTER = "Patient ID;Name;Birth date;Pack years\n007;A;01/02/1960;30,5\n008;B;1961-01-01;\n"


@pytest.fixture
def run_import(node, cli, tmp_path):
    node.configure()

    def run_import(kind, content, *options, fails=False):
        (tmp_path / "table.csv").write_text(content)
        return cli(
            "import", kind, tmp_path / "table.csv", *options, *node.config_option, fails=fails
        )

    return run_import


def test_import_command_reports_every_problem_and_records_nothing(node, run_import):
    output = run_import("roster", ROSTER.replace(";\n", ";lots\n"), fails=True)
    assert "--dates dmy" in output and "line 3: `pack_years`" in output
    assert node.query_rows(select(Patient)) == []


def test_import_command_preview_records_nothing(node, run_import):
    run_import("roster", ROSTER, "--dates", "dmy", "--preview")
    assert node.query_rows(select(Patient)) == []


def test_import_command_enrolls_patients_with_leading_zeros(node, run_import):
    run_import("roster", ROSTER, "--dates", "dmy")
    patient, _ = node.query_rows(select(Patient).order_by(Patient.id))
    assert (patient.external_id, str(patient.birth_date)) == ("007", "1960-02-01")
    assert (patient.pack_years, patient.next_action) == (30.5, "First screening CT")


@pytest.mark.parametrize("kind", ["risk-factors", "roster"])
def test_import_command_refuses_id_that_lost_leading_zeros(run_import, kind):
    run_import("roster", ROSTER, "--dates", "dmy")
    assert "leading zeros" in run_import(kind, "patient_id,pack_years\n7,10\n", fails=True)
