"""Fills the tables of the reference pages from the code. Run by `make docs`."""

import math
import re
from pathlib import Path

from pydicom import uid

from agent.config import NodeConfig
from agent.dicom.results import codes
from agent.dicom.sop_classes import (
    ANNOTATION_CLASSES,
    CT_CLASSES,
    DECODABLE_SYNTAXES,
    LABEL_MAP_STORAGE,
    RESULT_CLASSES,
)
from agent.network.dimse import associations, storage_scp, storage_scu
from agent.reporting.text.reason_messages import format_reason
from agent.runtime import limits
from cadcore.features.catalogue import CATALOGUE, FAMILIES
from cadcore.guidelines import bts, fleischner, lung_rads
from cadcore.models import load_models
from cadcore.tracking.repeatability import MIN_CHANGE_FRACTION, PROTOCOLS

DOCS = Path(__file__).parent
# These families repeat one pattern hundreds of times, so a few names stand for the rest.
MAX_LISTED_FEATURES = 60


def format_table(header, rows):
    """Return a Markdown table."""
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in (header, "-" * len(header), *rows)
    )


def format_uid_table(header, uids):
    """Return a table of the distinct `uids` and their names."""
    titles = {LABEL_MAP_STORAGE: "Label Map Segmentation Storage"}
    return format_table(
        (header, "UID"),
        [(titles.get(value, uid.UID(value).name), value) for value in dict.fromkeys(uids)],
    )


def format_features():
    """Return a section for each family of the feature catalogue."""
    parts = [f"There are {len(CATALOGUE):,} features."]
    for family in FAMILIES:
        parts += [
            f"## `{family.name}`",
            f"{family.definition} Regions: {', '.join(f'`{region}`' for region in family.regions)}.",
        ]
        if len(family.features) > MAX_LISTED_FEATURES or family.name.startswith("laws"):
            first, *_, last = family.features
            parts.append(f"{len(family.features)} features, from `{first.name}` to `{last.name}`.")
        else:
            rows = [
                (
                    f"`{feature.name}`",
                    feature.description,
                    feature.unit,
                    feature.ibsi,
                    "yes" if feature.size_dependent else "",
                )
                for feature in family.features
            ]
            parts.append(
                format_table(("Feature", "Meaning", "Unit", "IBSI", "Depends on size"), rows)
            )
    return "\n\n".join(parts)


def format_repeatability(field_name):
    """Return the limits of change in `field_name` of the shipped model, by size and protocol."""
    sizes = ("under 6 mm", "6 to 8 mm", "8 to 15 mm", "15 mm or more")

    def format_cell(fall, rise):
        decrease = max(MIN_CHANGE_FRACTION, -math.expm1(-fall))
        increase = max(MIN_CHANGE_FRACTION, math.expm1(rise))
        return f"-{decrease:.0%} to +{increase:.0%}"

    rows = [
        (size, *(format_cell(*pair) for pair in row))
        for size, row in zip(sizes, getattr(load_models().repeatability, field_name), strict=True)
    ]
    return format_table(("Diameter", *map(str.capitalize, PROTOCOLS)), rows)


def format_rules(rules):
    """Return a table of `rules`, each with the nodule states that it requires."""

    def format_row(rule):
        states = rule.conditions.get("state", ())
        state_names = [
            STATES[state]
            for state in STATES
            if state in ({states} if isinstance(states, str) else states)
        ]
        finding = rule.name[0].upper() + rule.name[1:] + (" †" if rule.reading else "")
        if rule.step.category:
            return finding, ", ".join(state_names), rule.step.category
        return finding, format_reason(rule.step.action)

    result_columns = ("When", "Category") if rules[0].step.category else ("Next step",)
    return format_table(("Rule", *result_columns), map(format_row, rules))


STATES = {"baseline": "by size", "new": "new", "growing": "growing"}
BLOCKS = {
    "lung_rads_benign": lambda: format_rules(lung_rads.BENIGN_RULES),
    "lung_rads_findings": lambda: format_rules(lung_rads.FINDING_RULES),
    "lung_rads_stepping": lambda: format_rules(lung_rads.STEP_DOWN_RULES),
    "lung_rads_steps": lambda: format_table(
        ("Category", "Next step"),
        [(category, format_reason(step.action)) for category, step in lung_rads.STEPS.items()],
    ),
    "fleischner": lambda: format_rules(fleischner.RULES),
    "bts": lambda: format_rules(bts.RULES),
    "features": format_features,
    "repeatability": lambda: format_repeatability("limits"),
    "mass": lambda: format_repeatability("mass_limits"),
    "identity": lambda: format_table(
        ("Setting", "Value"),
        [
            ("Implementation Class UID", associations.IMPLEMENTATION_UID),
            ("Largest PDU received", f"{associations.PDU_BYTES:,} bytes"),
            ("Associations at once, by default", NodeConfig().max_associations),
        ],
    ),
    "images": lambda: format_uid_table("Analysed", CT_CLASSES),
    "marks": lambda: format_uid_table("Read for annotations", ANNOTATION_CLASSES),
    "syntaxes": lambda: format_uid_table(
        "Accepted for those, in order of preference", DECODABLE_SYNTAXES
    ),
    "results": lambda: (
        format_uid_table("Created", RESULT_CLASSES.values())
        + "\n\n"
        + format_uid_table("Proposed for those", storage_scu.SENT_SYNTAXES)
    ),
    "statuses": lambda: format_table(
        ("Status", "When"),
        [
            (
                f"{storage_scp.SUCCESS:04X}",
                "The object is on disk and synced, or is one of the node's own results",
            ),
            (
                f"{storage_scp.NOT_AUTHORISED:04X}",
                "The peer is no sender, and was not asked for it",
            ),
            (
                f"{storage_scp.OUT_OF_RESOURCES:04X}",
                "The disk is short of space, or cannot be written",
            ),
            (
                f"{storage_scp.CANNOT_UNDERSTAND:04X}",
                "The object is truncated, damaged or past a limit",
            ),
        ],
    ),
    "private": lambda: format_table(
        ("Code", "Meaning"),
        [
            (code.value, code.meaning)
            for code in vars(codes).values()
            if getattr(code, "scheme_designator", "") == codes.PRIVATE_SCHEME
        ],
    ),
    "limits": lambda: format_table(
        ("What", "Limit"),
        [
            ("An object, and its pixels unpacked", f"{limits.MAX_OBJECT_BYTES >> 30} GiB"),
            (
                "A deflated object unpacked, or what precedes an object's pixels",
                f"{limits.MAX_HEADER_BYTES >> 20} MiB",
            ),
            ("Pixels in a slice", f"{limits.MAX_SLICE_PIXELS:,}"),
            (
                "A series",
                f"{limits.MAX_SERIES_SLICES:,} slices, {limits.MAX_SERIES_VOXELS:,} voxels",
            ),
            (
                "Objects in a study",
                f"{limits.MAX_STUDY_INSTANCES:,}; more are quarantined in `unreadable/`",
            ),
            ("Series of one prior that are tried", limits.MAX_RETRIEVED_SERIES),
            ("Unused priors that a report lists", limits.MAX_LISTED_PRIORS),
            ("Nesting in an annotation", limits.MAX_SR_DEPTH),
            ("Annotations in a study", limits.MAX_STUDY_SEEDS),
            ("An HL7 message", f"{limits.MAX_HL7_BYTES >> 20} MiB"),
            ("An upload or a STOW-RS request", f"{limits.MAX_UPLOAD_BYTES >> 30} GiB"),
            (
                "A media import, unpacked",
                f"{limits.MAX_UNPACKED_BYTES >> 30} GiB, {limits.MAX_MEDIA_FILES:,} files",
            ),
            ("Letters in one PDF", limits.MAX_LETTERS),
            (
                "A table",
                f"{limits.MAX_TABLE_BYTES >> 20} MiB, {limits.MAX_TABLE_ROWS:,} rows, {limits.MAX_TABLE_CELLS:,} cells",
            ),
        ],
    ),
}


def fill_generated_blocks(text):
    """Return the page `text` with each block of `BLOCKS` regenerated."""

    def fill_block(block):
        return (
            f"<!-- {block[1]} -->\n{BLOCKS[block[1]]()}\n<!-- end -->"
            if block[1] in BLOCKS
            else block[0]
        )

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill_block, text, flags=re.S)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(fill_generated_blocks(page.read_text(encoding="utf-8")), encoding="utf-8")
