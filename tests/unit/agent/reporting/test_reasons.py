"""The message catalogue."""

from typing import get_args

from agent.reporting.text.reason_messages import REASON_MESSAGES, format_reason
from cadcore.reasons import Code, Reason, make_reason


def test_catalogue_has_message_for_each_code():
    assert set(REASON_MESSAGES) == set(get_args(Code))


def test_reason_keeps_values_through_json_round_trip():
    rule = make_reason("rule", name="part-solid", diameter_mm=12.1, core_mm=6, state="slow_growth")
    stored = make_reason("category", category="4B", rule=rule).model_dump_json()
    assert format_reason(Reason.model_validate_json(stored)) == (
        "Lung-RADS 4B: part-solid (slow growth; mean diameter 12.1 mm; core 6 mm)"
    )


def test_reason_does_not_interpolate_text_of_peer():
    assert format_reason(make_reason("text", text="{text.__class__} %s")) == "{text.__class__} %s"
