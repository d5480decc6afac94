"""Who is eligible for lung screening, by USPSTF 2021 or by CMS 2022."""

from datetime import date
from typing import Literal, NamedTuple

from dateutil.relativedelta import relativedelta

from cadcore.reasons import Reason, make_reason

Criteria = Literal["uspstf", "cms"]
Smoking = Literal["current", "former", "never"]
# `ending`: eligible today, but no longer by the next scan.
Eligibility = Literal["eligible", "ending", "not_eligible", "unknown"]

_MIN_AGE = 50
_MIN_PACK_YEARS = 20
_SMOKE_FREE_YEARS = 15
_MAX_AGES: dict[Criteria, int] = {"uspstf": 80, "cms": 77}


class EligibilityResult(NamedTuple):
    """A patient's eligibility, with the reason unless it is `eligible`."""

    eligibility: Eligibility
    reason: Reason | None
    # The first later day on which time alone changes it.
    changes_on: date | None = None


def assess_eligibility(
    criteria: Criteria,
    today: date,
    birth_date: date | None,
    smoking: Smoking | None,
    pack_years: float | None,
    quit_on: date | None,
    next_scan: date | None = None,
) -> EligibilityResult:
    """Assess eligibility on `today`. One failed criterion decides, even if others are unknown."""
    # The first day on which each no longer holds.
    ends: dict[date, Reason] = {}
    if birth_date:
        max_age = _MAX_AGES[criteria]
        ends[birth_date + relativedelta(years=max_age + 1)] = make_reason("too_old", years=max_age)
    if quit_on and smoking != "current":
        last_day = quit_on + relativedelta(years=_SMOKE_FREE_YEARS, days=1)
        ends[last_day] = make_reason("smoke_free", years=_SMOKE_FREE_YEARS)
    end = min(ends, default=None)
    if smoking == "never":
        return EligibilityResult("not_eligible", make_reason("never_smoked"))
    if pack_years is not None and pack_years < _MIN_PACK_YEARS:
        return EligibilityResult(
            "not_eligible", make_reason("few_pack_years", pack_years=_MIN_PACK_YEARS)
        )
    if end and end <= today:
        return EligibilityResult("not_eligible", ends[end])
    if birth_date and today < (start := birth_date + relativedelta(years=_MIN_AGE)):
        return EligibilityResult("not_eligible", make_reason("too_young", years=_MIN_AGE), start)
    if end and next_scan and end <= next_scan:
        return EligibilityResult(
            "ending", make_reason("eligible_until", day=str(end), cause=ends[end]), end
        )
    recorded: dict[str, object] = {
        "birth date": birth_date,
        "pack-years": pack_years,
        "smoking status": smoking or quit_on,
    }
    recorded["quit date"] = smoking != "former" or quit_on
    if missing := [name for name, value in recorded.items() if value is None]:
        return EligibilityResult(
            "unknown", make_reason("not_recorded", what=", ".join(missing)), end
        )
    return EligibilityResult("eligible", None, end)
