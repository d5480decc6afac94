"""Studies whose findings come from the product's guidelines, with no pixels."""

from datetime import UTC, datetime, time, timedelta

from agent.db.models import Study
from agent.pipeline.analysis.persistence import store_findings
from agent.runtime import clock
from cadcore.analysis.clinical_context import ClinicalContext
from cadcore.analysis.observations import ScanSummary
from cadcore.analysis.recommendations import apply_guidelines
from cadcore.findings import Findings, Nodule, Risk, Signature
from tests.support.screening.nodule_histories import get_scan_date, make_history, make_solid

SIGNATURE = Signature(by="doctor", at=datetime(2020, 1, 10, tzinfo=UTC))


def set_clock_after_scan(month):
    """Set the clock to the day after the scan of `month`."""
    clock.set_time(datetime.combine(get_scan_date(month) + timedelta(1), time(12)))


def make_nodule_spec(mm, confirmed=False, uid="1", probability=0.03, prior_months=(), **fields):
    """Describe a solid nodule that had the same size in `prior_months`. `fields` are `Nodule`'s."""
    return {
        "mm": mm,
        "prior_months": prior_months,
        "probability": probability,
        "fields": {"tracking_uid": uid, "confirmed": confirmed, **fields},
    }


def make_findings(month, specs, purpose="incidental", guideline=None, final=None, **fields):
    """Return the findings of a scan in `month` with a nodule for each of `specs`."""
    acquired = datetime.combine(get_scan_date(month), time(9))
    guideline = guideline or ("fleischner" if purpose == "incidental" else "lung_rads")
    histories = [
        make_history(dict.fromkeys((*spec["prior_months"], month), make_solid(spec["mm"])))
        for spec in specs
    ]
    assessed = [index for index, spec in enumerate(specs) if not spec["fields"].get("is_opacity")]
    advised = apply_guidelines(
        ScanSummary(study_uid="", acquired=acquired, lungs_covered=True),
        [histories[index] for index in assessed],
        [specs[index]["fields"]["confirmed"] for index in assessed],
        ClinicalContext(purpose=purpose, guideline=guideline, final_category=final),
    )
    advice = dict(zip(assessed, advised.nodules, strict=True))
    nodules = []
    for index, (spec, history) in enumerate(zip(specs, histories, strict=True)):
        lung_rads, recommendation = advice.get(index, (None, None))
        risk = Risk(
            probability=spec["probability"],
            interval=(0, 1),
            brock=0,
            drivers=(),
            assumed=(),
            outside_training=None,
        )
        defaults = {
            "number": index + 1,
            "source": "reader" if spec["fields"]["confirmed"] else "finder",
            "position_mm": (0, 0, 0),
            "location": None,
            "type": "solid",
            "measurement": history.snapshots[-1].size,
            "risk": risk if recommendation else None,
            "lung_rads": lung_rads.category if lung_rads and purpose == "screening" else None,
            "recommendation": recommendation,
            "change": history.snapshots[-1].change,
        }
        nodules.append(Nodule(**defaults | spec["fields"]))
    return Findings(
        study_uid="",
        acquired=acquired,
        purpose=purpose,
        nodules=tuple(nodules),
        **{"lungs_covered": True, **advised.fields, **fields},
    )


def make_analyzed_study(month, *specs, final=None, is_signed=False, origin="live", **options):
    """Return an item for `records.add_patient`. `options` are those of `make_findings`."""
    signature = SIGNATURE if is_signed else None
    findings = make_findings(month, specs, final=final, signature=signature, **options)
    study = Study(id=0, acquired=findings.acquired, origin=origin, original_patient_id=0)
    store_findings(study, findings, will_send=True)
    study.id = None
    return study, final
