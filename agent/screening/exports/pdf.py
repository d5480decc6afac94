"""Renders a patient's history as a PDF."""

import io
from collections.abc import Sequence
from datetime import date
from typing import Any

from reportlab.graphics.shapes import Circle, Drawing, Line, PolyLine, String
from reportlab.lib import colors
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import Image, KeepTogether, SimpleDocTemplate, Spacer, Table

from agent import PRODUCT
from agent.db.models import Study
from agent.reporting.images.captures import PixelSource, render_thumbnail
from agent.reporting.text import events as events_text
from agent.reporting.text import findings as findings_text
from agent.reporting.text.report import format_report
from agent.reporting.trend_chart import Curve, build_trend_curves
from agent.screening.exports.pdf_fonts import BODY_STYLE, MUTED_COLOUR, make_paragraph
from agent.screening.exports.released import WITHHELD_NEXT_STEP
from agent.screening.history import (
    NoduleTimeline,
    PatientHistory,
    TimelinePoint,
    format_result_heading,
)
from agent.screening.status_text import format_follow_up_status, format_verdicts
from cadcore.findings import NOTICE, Findings

_ACCENT_COLOUR = colors.HexColor("#0b6e99")
_RULE_COLOUR = colors.HexColor("#d9e0e7")
_CONTENT_WIDTH = 515
_SCANS_PER_ROW = 6
_SMALL_STYLE = ParagraphStyle("small", BODY_STYLE, fontSize=7.5, leading=10, textColor=MUTED_COLOUR)
_HEADING_STYLE = ParagraphStyle(
    "heading", BODY_STYLE, fontName="Bold", fontSize=11, leading=14, spaceBefore=14, spaceAfter=4
)
_STRONG_STYLE = ParagraphStyle("strong", BODY_STYLE, fontName="Bold")
_TITLE_STYLE = ParagraphStyle("title", _HEADING_STYLE, fontSize=17, leading=22, spaceBefore=0)


def _build_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], widths: Sequence[float]
) -> Table:
    cells = [
        [make_paragraph(name, _SMALL_STYLE) for name in header],
        *([make_paragraph(cell) for cell in row] for row in rows),
    ]
    style: Any = [
        ("LINEBELOW", (0, 0), (-1, -1), 0.4, _RULE_COLOUR),
        ("VALIGN", (0, 0), (-1, -1), "TOP"),
        ("LEFTPADDING", (0, 0), (-1, -1), 0),
    ]
    return Table(cells, widths, style=style, repeatRows=1, hAlign="LEFT")


def render_history_pdf(history: PatientHistory, pixel_source: PixelSource, today: date) -> bytes:
    """Return the PDF of `history`, with thumbnails from `pixel_source` and `today` as print date."""
    patient = history.patient
    birth_date = findings_text.format_date(patient.birth_date, "unknown")
    sex = patient.sex or "sex unknown"
    identity_line = f"ID {patient.external_id or 'none'}  ·  born {birth_date}  ·  {sex}"
    story: list[Any] = [
        make_paragraph(findings_text.format_person_name(patient.name), _TITLE_STYLE),
        make_paragraph(identity_line),
        make_paragraph(
            WITHHELD_NEXT_STEP if history.withheld else format_follow_up_status(patient),
            _HEADING_STYLE,
        ),
    ]
    examinations = [
        (
            findings_text.format_date(study.acquired),
            "Not released" if study.id in history.withheld else _format_category(study, findings),
            _format_recommendation(findings),
        )
        for study, findings in reversed(history.studies)
    ]
    story += [
        make_paragraph("Examinations", _HEADING_STYLE),
        _build_table(("Date", "Category", "Advice at the time"), examinations, (70, 160, 285)),
    ]
    nodule_numbers = history.nodule_numbers
    records = [
        (
            event.occurred_on,
            events_text.format_event(payload)
            + (f", nodule {nodule_numbers[event.id]}" if event.id in nodule_numbers else ""),
        )
        for event, payload in history.outcomes
    ]
    # Contacts and bookings are internal, and this PDF goes to the referrer and the PACS.
    records += [
        (event.occurred_on, events_text.format_event(payload))
        for event, payload in history.events
        if payload.event not in ("contacted", "scheduled")
    ]
    if records:
        story += [
            make_paragraph("Outcomes and referrals", _HEADING_STYLE),
            _build_table(("Date", "What"), sorted(records), (70, 445)),
        ]
    latest_findings = next(
        (findings for _, findings in reversed(history.studies) if findings), None
    )
    if latest_findings:
        story.append(
            make_paragraph(
                f"Report of {findings_text.format_date(latest_findings.acquired)}", _HEADING_STYLE
            )
        )
        for paragraph in format_report(latest_findings).split("\n\n"):
            story += [make_paragraph(paragraph), Spacer(0, 5)]
    story += [
        KeepTogether(_build_nodule_section(timeline, pixel_source))
        for timeline in history.timelines
    ]
    if not latest_findings:
        story += [Spacer(0, 14), make_paragraph(NOTICE, _SMALL_STYLE)]

    def draw_footer(canvas: Any, document: Any) -> None:
        line = make_paragraph(
            f"{PRODUCT}  ·  ID {patient.external_id}  ·  printed {today}  ·  page {document.page}",
            _SMALL_STYLE,
        )
        line.wrapOn(canvas, _CONTENT_WIDTH, 20)
        line.drawOn(canvas, 40, 22)

    buffer = io.BytesIO()
    margins: Any = {"leftMargin": 34, "rightMargin": 34, "topMargin": 34, "bottomMargin": 40}
    SimpleDocTemplate(buffer, pagesize=A4, title="Lung nodule history", **margins).build(
        story, draw_footer, draw_footer
    )
    return buffer.getvalue()


def _format_category(study: Study, findings: Findings | None) -> str:
    fallback = "Used as a prior" if study.state == "prior" else "Not analysed"
    return format_result_heading(study, findings) or fallback


def _format_recommendation(findings: Findings | None) -> str:
    return (findings_text.format_management(findings) or findings.refusal or "") if findings else ""


def _format_caption(point: TimelinePoint) -> list[str]:
    overruled = [f"Overruled: final {point.overruled_by}"] if point.overruled_by else []
    return findings_text.list_timepoint_lines(point.timepoint, point.nodule) + overruled


def _build_nodule_section(timeline: NoduleTimeline, pixel_source: PixelSource) -> list[Any]:
    nodule, points = timeline.latest, timeline.points
    cells = []
    for point in points:
        cell: list[Any] = [
            make_paragraph(findings_text.format_date(point.timepoint.acquired), _SMALL_STYLE)
        ]
        if thumbnail := render_thumbnail(nodule, point.timepoint, pixel_source, 200):
            thumbnail.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            cell.append(Image(buffer, 80, 80, hAlign="LEFT"))
        cells.append(cell + [make_paragraph(line, _SMALL_STYLE) for line in _format_caption(point)])
    table_style: Any = [("VALIGN", (0, 0), (-1, -1), "TOP"), ("LEFTPADDING", (0, 0), (-1, -1), 0)]
    heading, *lines = findings_text.list_nodule_lines(nodule)
    flowables: list[Any] = [
        make_paragraph(
            heading.rstrip(".") + ("" if timeline.current else " (no longer followed)"),
            _HEADING_STYLE,
        ),
        *(make_paragraph(line, _STRONG_STYLE) for line in format_verdicts(timeline)),
        make_paragraph(" ".join(lines)),
    ]
    for row in (
        cells[start : start + _SCANS_PER_ROW] for start in range(0, len(cells), _SCANS_PER_ROW)
    ):
        flowables.append(
            Table(
                [row],
                [_CONTENT_WIDTH / _SCANS_PER_ROW] * len(row),
                style=table_style,
                hAlign="LEFT",
            )
        )
    if not nodule.is_opacity and (curves := build_trend_curves(timeline)):
        charts = [_draw_trend_chart(curve) for curve in curves]
        flowables.append(Table([charts], style=table_style, hAlign="LEFT"))
    return flowables


def _draw_trend_chart(curve: Curve) -> Drawing:
    drawing = Drawing(250, 90)
    points = [(26 + 198 * point.x, 18 + 46 * point.y) for point in curve.points]
    label_style: Any = {"fontName": "Text", "fontSize": 7, "fillColor": MUTED_COLOUR}
    drawing.add(String(0, 81, findings_text.apply_typography(curve.title), **label_style))
    drawing.add(Line(0, 14, 250, 14, strokeColor=_RULE_COLOUR))
    drawing.add(
        PolyLine([value for point in points for value in point], strokeColor=_ACCENT_COLOUR)
    )
    for (x, y), point in zip(points, curve.points, strict=True):
        drawing.add(Circle(x, y, 2, fillColor=_ACCENT_COLOUR, strokeColor=None))
        if point.labelled:
            drawing.add(String(x, y + 5, point.value, textAnchor="middle", **label_style))
        if point.x in (0, 1):
            drawing.add(String(x, 4, point.day, textAnchor="middle", **label_style))
    return drawing
