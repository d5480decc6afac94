"""The programme's statistics agree with the exports, and with the patient lists behind them."""

from collections import Counter
from datetime import timedelta

import pytest

from agent.db.event_types import FollowUpEvent, Outcome
from agent.screening.statistics import PATIENT_LISTS, Period, compute_screening_statistics
from tests.support.environment import TODAY, format_days_ago
from tests.support.node_harness import NodeHarness
from tests.support.screening.actions import export_rows
from tests.support.screening.patient_page import list_worklist
from tests.support.screening.records import add_patient, make_study_record
from tests.support.simulation.runtime import simulate_runtime

LAST_YEAR = Period.from_bounds(TODAY - timedelta(365), None, TODAY)


def make_cancer_record(days_ago, stage=None):
    return Outcome(diagnosis="cancer", method="biopsy", stage=stage), TODAY - timedelta(days_ago)


def make_exit_record(reason):
    return FollowUpEvent(event="left", reason=reason), TODAY - timedelta(100)


def compute_statistics(node, period):
    with node.context.database.read() as session:
        return compute_screening_statistics(session, period)


def get_patient_ids(rows):
    return sorted({row["patient_id"] for row in rows})


class ProgrammeOutputs:
    def __init__(self, node):
        self.statistics = compute_statistics(node, LAST_YEAR)
        self.patient_lists = {
            name: sorted(list_worklist(node, view="all", statistic=(name, LAST_YEAR, "IA")))
            for name in PATIENT_LISTS
        }
        self.examinations, self.outcomes = export_rows(node), export_rows(node, "outcomes")
        self.screenings = [
            row
            for row in self.examinations
            if (row["purpose"], row["state"]) == ("screening", "done")
        ]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    histories = {
        "returned": [make_study_record(300, "3"), make_study_record(120, "2")],
        "lost": [make_study_record(300, "3"), make_exit_record("lost")],
        "died": [make_study_record(300, "3"), make_exit_record("died")],
        "refused": [
            make_study_record(300, "3"),
            make_study_record(120, refusal="a slice is missing"),
        ],
        "detected": [
            make_study_record(290, "4A"),
            make_study_record(200, "4B"),
            make_cancer_record(170),
            make_cancer_record(150, "IA"),
        ],
        "missed": [make_study_record(250, "2"), make_cancer_record(50)],
        "incidental": [make_study_record(250, "4B", purpose="incidental"), make_cancer_record(200)],
    }
    directory = tmp_path_factory.mktemp("statistics")
    with simulate_runtime(seed=0) as simulated_time, NodeHarness(directory, simulated_time) as node:
        node.configure()
        for name, history in histories.items():
            add_patient(node.context, *history, name=name)
        return ProgrammeOutputs(node)


def test_statistics_without_period_count_returning_patients(node):
    context = node.configure().context
    add_patient(context, make_study_record(500, "2"), make_study_record(130, "2"), name="returned")
    add_patient(context, make_study_record(300, "3"), name="absent")
    statistics = compute_statistics(node, Period.from_bounds(None, None, TODAY))
    assert (statistics.adherence.hits, statistics.adherence.total) == (1, 2)
    assert statistics.categories["3"] == statistics.categories["2"] == 1


def test_statistics_adherence_matches_export_and_lists(outputs):
    due = [
        row
        for row in outputs.examinations
        if row["returned"] and row["next_ct_due"] < format_days_ago(90)
    ]
    absent = get_patient_ids(row for row in due if row["returned"] == "False")
    assert absent == outputs.patient_lists["not-returned"] == ["lost", "refused"]
    adherence = outputs.statistics.adherence
    assert adherence.hits == 2
    assert adherence.total == len(get_patient_ids(due)) == len(outputs.patient_lists["followed"])


def test_statistics_categories_match_export(outputs):
    expected = Counter(row["category"] for row in outputs.screenings)
    assert +Counter(outputs.statistics.categories) == expected


def test_statistics_detection_rate_matches_export_and_list(outputs):
    with_cancer = get_patient_ids(row for row in outputs.screenings if row["days_to_cancer"])
    assert with_cancer == outputs.patient_lists["cancer"] == ["detected", "missed"]
    detection = outputs.statistics.detection
    assert detection.hits == 2
    assert detection.total == len(get_patient_ids(outputs.screenings)) == 6


def test_statistics_positive_predictive_value_matches_export(outputs):
    positive = get_patient_ids(row for row in outputs.screenings if row["category"] not in "12")
    assert outputs.statistics.ppv.hits == 1
    assert outputs.statistics.ppv.total == len(positive) == 5


def test_statistics_give_days_to_diagnosis(outputs):
    assert outputs.statistics.days_to_diagnosis == 120


def test_statistics_stages_match_export_and_list(outputs):
    assert outputs.statistics.stages == {"IA": 1, "Not recorded": 1}
    assert outputs.patient_lists["stage"] == ["detected"]
    assert [row["stage"] for row in outputs.outcomes] == ["", "IA", "", ""]
