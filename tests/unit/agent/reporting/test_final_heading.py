"""`Findings.is_final` under each guideline, and the heading that states it."""

from datetime import UTC, datetime

import pytest

from agent.reporting.text.findings import format_heading
from cadcore.findings import Findings, Recommendation, Signature, UnprocessedAnnotation
from cadcore.guidelines.lung_rads import make_final_recommendation
from cadcore.reasons import make_reason

SIGNATURE = Signature(by="radiologist", at=datetime(2026, 3, 1, tzinfo=UTC))
FINAL_CATEGORY = make_final_recommendation("3", None)
GUIDELINES = ("lung_rads", "fleischner", "bts")
KINDS = ("complete", "incomplete", "unconfirmed", "refused")


def make_findings(guideline, kind):
    purpose = "screening" if guideline == "lung_rads" else "incidental"
    findings = Findings(study_uid="1.2", acquired=None, purpose=purpose)
    if kind == "refused":
        return findings.replace(refusal="a slice is missing")
    advice = Recommendation(
        guideline=guideline,
        category="4A" if guideline == "lung_rads" else None,
        rule=None,
        action=make_reason("ct_in", months=3),
        due=None,
    )
    return findings.replace(
        with_detections=advice,
        provisional=None if kind == "unconfirmed" else advice,
        unanalysed=[UnprocessedAnnotation(reason=make_reason("not_in_lung"))]
        if kind == "incomplete"
        else [],
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("guideline", GUIDELINES)
def test_heading_is_final_only_with_a_category_or_a_signature_that_settles_it(guideline, kind):
    is_settled = kind == "refused" or (kind == "complete" and guideline != "lung_rads")
    for fields, expected in (
        ({}, False),
        ({"signature": SIGNATURE}, is_settled),
        ({"final": FINAL_CATEGORY}, True),
        ({"signature": SIGNATURE, "final": FINAL_CATEGORY}, True),
    ):
        findings = make_findings(guideline, kind).replace(**fields)
        heading = format_heading(findings)
        assert findings.is_final == heading.endswith("(final)") == expected, fields
        assert not (expected and "provisional" in heading)
