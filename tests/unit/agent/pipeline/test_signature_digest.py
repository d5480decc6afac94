"""A signature's digest covers clinical values, and neither sentences nor derived figures."""

import json
import runpy
from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.db.database import MIGRATIONS_DIRECTORY
from agent.db.json_schemas import FINDINGS_SCHEMA
from agent.pipeline.content_hash import compute_signature_digest, get_clinical_content
from cadcore.findings import (
    Cavity,
    Findings,
    Growth,
    Measurement,
    Nodule,
    ReaderValues,
    Recommendation,
    Risk,
    Timepoint,
    UnprocessedAnnotation,
)
from cadcore.interpretations import ExaminationInterpretation, NoduleInterpretation
from cadcore.reasons import make_reason

MIGRATION = runpy.run_path(str(MIGRATIONS_DIRECTORY / "versions" / "0004_signature_digests.py"))
SIZE = Measurement(
    position_mm=(1.5, -2, 0),
    volume_mm3=524,
    mass_mg=540,
    long_axis_mm=10.2,
    short_axis_mm=9.8,
    mean_diameter_mm=10,
    mean_hu=30,
    solid_core_mm=10.2,
    solid_share=1,
    calcification="none",
    pleural_contact=0,
    slice_mm=1,
)
PRIOR = Timepoint(
    study_uid="1.1",
    acquired=datetime(2025, 3, 1),
    presence="present",
    measurement=SIZE.replace(volume_mm3=180),
)
GROWTH = Growth(
    since_study_uid="1.1",
    days=365,
    volume_percent=191.1,
    error_percent=25,
    diameter_mm=3,
    mass_percent=190,
    solid_core_mm=3,
    probability=None,
    doubling_time_days=237,
    doubling_interval_days=(200, 300),
)
RISK = Risk(
    probability=0.3, interval=(0.2, 0.4), brock=0.1, drivers=(), assumed=(), outside_training=None
)
NODULE = Nodule(
    tracking_uid="1.3",
    number=1,
    source="reader",
    confirmed=True,
    position_mm=SIZE.position_mm,
    location=None,
    type="solid",
    measurement=SIZE,
    risk=RISK,
    triage="high_risk",
    change="growing",
    growth=GROWTH,
    history=(PRIOR,),
)
RECOMMENDATION = Recommendation(
    guideline="fleischner", rule=None, action=make_reason("ct_in", months=3), due=date(2026, 6, 1)
)


def make_findings(recommendation=RECOMMENDATION, **nodule_fields):
    return Findings(
        study_uid="1.2",
        acquired=datetime(2026, 3, 1, 9),
        provisional=recommendation,
        with_detections=recommendation,
        nodules=(NODULE.replace(**nodule_fields),),
    )


def test_digest_equals_that_of_the_latest_migration_of_digests():
    """If this fails, every stored signature is void. Add a migration that recomputes them."""
    assert compute_signature_digest(make_findings()) == "3315c82c6e6b08d2a368c4457fec4a96"


@given(
    length_mm=st.floats(0, 150),
    position_mm=st.tuples(*[st.floats(-500, 500)] * 3),
    text=st.text(max_size=20),
    acquired=st.none() | st.datetimes(),
    has_cavity=st.booleans(),
)
def test_migration_gives_the_products_digest(length_mm, position_mm, text, acquired, has_cavity):
    cavity = Cavity(
        kind="cyst", air_mm=length_mm, wall_mm=2, thickest_wall_mm=3, mural_nodule_mm=None
    )
    findings = make_findings(
        position_mm=position_mm,
        measurement=SIZE.replace(cavity=cavity if has_cavity else None),
        reader_values=ReaderValues(long_axis_mm=length_mm),
        history=(PRIOR.replace(acquired=acquired),),
    ).replace(
        acquired=acquired,
        interpretation=ExaminationInterpretation(significant_finding=text),
        unanalysed=(
            UnprocessedAnnotation(reason=make_reason("text", text=text), position_mm=position_mm),
        ),
    )
    assert MIGRATION["compute_new_digest"](
        FINDINGS_SCHEMA.dump(findings)
    ) == compute_signature_digest(findings)


def test_migration_skips_findings_of_release_0_2_0():
    assert MIGRATION["compute_old_digest"](json.dumps({"nodules": []})) is None


@given(st.lists(st.text(min_size=1), min_size=2, max_size=2, unique=True))
def test_digest_ignores_sentences(sentences):
    def compute_digest(sentence):
        reason = make_reason("text", text=sentence)
        findings = make_findings(
            RECOMMENDATION.replace(action=reason, rule=reason), reasons=(reason,)
        )
        annotations = (UnprocessedAnnotation(reason=reason),)
        return compute_signature_digest(
            findings.replace(refusal=sentence, notes=(reason,), unanalysed=annotations)
        )

    assert len(set(map(compute_digest, sentences))) == 1


def test_clinical_content_changes_with_cause_of_refusal():
    findings = Findings(study_uid="1.2", acquired=None, refusal="a slice is missing")
    withdrawn = findings.replace(refusal="its images were rejected")
    assert get_clinical_content(findings) != get_clinical_content(withdrawn)


@given(st.floats(-9, 9), st.floats(-99, 999), st.integers(1, 999))
def test_clinical_content_ignores_derived_growth_values(diameter_mm, percent, days):
    growth = GROWTH.replace(
        diameter_mm=diameter_mm, volume_percent=percent, doubling_time_days=days
    )
    assert get_clinical_content(make_findings(growth=growth)) == get_clinical_content(
        make_findings()
    )


def test_digest_ignores_added_fields():
    class ExtendedInterpretation(NoduleInterpretation):
        is_reviewed: bool = False

    class ExtendedNodule(Nodule):
        interpretation: ExtendedInterpretation = ExtendedInterpretation()
        comment: str = ""

    class ExtendedFindings(Findings):
        nodules: tuple[ExtendedNodule, ...]

    nodule = ExtendedNodule(**dict(NODULE) | {"interpretation": ExtendedInterpretation()})
    findings = ExtendedFindings(**dict(make_findings()) | {"nodules": (nodule,)})
    assert compute_signature_digest(findings) == compute_signature_digest(make_findings())


CLINICAL_CHANGES = {
    "action": {"recommendation": RECOMMENDATION.replace(action=make_reason("ct_at", months=3))},
    "interval": {"recommendation": RECOMMENDATION.replace(action=make_reason("ct_in", months=6))},
    "due date": {"recommendation": RECOMMENDATION.replace(due=None)},
    "size": {"measurement": SIZE.replace(long_axis_mm=10.3)},
    "prior size": {"history": (PRIOR.replace(measurement=SIZE),)},
    "prior date": {"history": (PRIOR.replace(acquired=datetime(2024, 3, 1)),)},
    "change": {"change": "uncertain"},
    "type": {"type": "part_solid"},
    "category": {"lung_rads": "4B"},
    "probability": {"risk": RISK.replace(probability=0.31)},
    "opacity": {"is_opacity": True},
    "source": {"source": "finder"},
    "reader value": {"reader_values": ReaderValues(margin="spiculated")},
    "interpretation": {"interpretation": NoduleInterpretation(herder_percent=0)},
}


@pytest.mark.parametrize("name", CLINICAL_CHANGES)
def test_digest_changes_with_clinical_value(name):
    findings = make_findings(**CLINICAL_CHANGES[name])
    assert compute_signature_digest(findings) != compute_signature_digest(make_findings())
