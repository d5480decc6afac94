"""The message catalogue: a format string for each reason code."""

from string import Formatter
from typing import Any

from agent.runtime.pluralize import format_count
from cadcore.errors import InputError
from cadcore.reasons import Code, Reason, get_error_reason

# For a value whose field ends in `:term`.
TERMS = {
    "part_solid": "part-solid",
    "non_solid": "non-solid",
    "lung_rads": "Lung-RADS v2022",
    "fleischner": "Fleischner 2017",
    "bts": "BTS 2015",
    "baseline": "at baseline",
    "slow_growth": "slow growth",
    "growing_again": "growing",
    "crossed": "crossed a threshold",
    "shrunk": "shrunk from 4B or 4X, so by Perinode's reading it goes by its size",
    "spiculation": "seems spiculated",
    "doubling": "has doubled within a year",
    "poorly_defined": "poorly defined",
    "family_history": "family history of lung cancer",
    "benign_calcium": "benign calcification",
    "vessel": "a vessel",
    "airway": "an airway or its wall",
    "lung": "empty lung",
    "bone": "a rib or other bone",
    "mediastinum": "the mediastinum",
    "wall": "the chest wall, the diaphragm or tissue beyond them",
    "air": "air outside the lungs",
    "margin": "a margin",
    "helper": "a planning aid",
    "future": "in the future",
    "before_birth": "before the patient's birth",
    "too_early": "before there were body CTs",
}
# For a value whose field ends in `:pattern`.
PATTERN_NAMES = {
    "fat": "fat, as in a lipoma",
    "band": "a band of atelectasis or scar",
    "consolidation": "diffuse consolidation",
}
# The facts that a guideline's rule can be met by.
_RULE_FACTS = {
    "state": "{:term}",
    "diameter_mm": "mean diameter {:g} mm",
    "counted_mm": "counted as {:g} mm",
    "long_axis_mm": "longest diameter {:g} mm",
    "volume_mm3": "{:,} mm3",
    "core_mm": "core {:g} mm",
    "sized_on": "classed by its size on {}",
    "growth_mm": "up by {:g} mm",
    "core_growth_mm": "core up by {:g} mm",
    "other_growth": "{}",
    "doubling_days": "doubling in {} days",
    "other_doubling": "{}",
    "brock_percent": "Brock {:g}% as the only nodule",
    "herder_percent": "Herder {:g}%",
    "months": "followed for {} months",
    "months_known": "known for {} months",
    "months_with_core": "core seen for {} months",
}
REASON_MESSAGES: dict[Code, str] = {
    "text": "{text}",
    "outside_scan": "the mark is outside the scan",
    "no_nodule": "no nodule at this mark, which seems to be on {structure:term}",
    "not_in_lung": "the mark is not in a lung",
    "too_large": "the outline is over {mm:g} mm long, so it is not a nodule",
    "labelled_otherwise": "the mark is labelled as {role:term} ({word}), not as a nodule",
    "empty_outline": "its outline is empty",
    "other_breath": "it is on another acquisition, in which the lungs lay differently",
    "other_patients_mark": "it names another patient",
    "nothing_on_key_image": "no nodule was found on the key image",
    "other_frame_of_reference": "it is on another scan, in another frame of reference",
    "images_purged": "the scan's images are no longer here",
    "marked_on_prior": "marked on the prior of {day}: {cause}",
    "place_not_covered": "the other scan does not cover its place",
    "place_not_found": "its place in the other scan could not be found",
    "not_ruled_out": "it could be neither found nor ruled out in the other scan",
    "better_match": "another nodule matches its place better",
    "other_images_purged": "the other scan's images are no longer here",
    "change_uncertain": "Change is uncertain: {cause}",
    "outline_unreliable": "an outline is too uncertain to compare",
    "only_outline_grew": "its outline grew but its mass did not",
    "increase_unconfirmed": "it measures larger or denser, but measurement error could explain that",
    "no_prior_checked": "priors were not checked",
    "not_earlier": "it was not made before this scan",
    "no_ct": "it holds no CT",
    "no_lungs": "its images show no lungs",
    "withdrawn": "its images were rejected or moved",
    "ignored_by_rule": "a rule in the configuration ignores it",
    "beyond_limit": "it is beyond the limit on the number of priors",
    "too_many_images": "its series are over the size limit",
    "too_few_images": "it has too few slices",
    "not_in_archive": "the archive no longer lists it",
    "doubtful_patient": "it has this Patient ID, but its patient may not be the same",
    "other_patient": "a radiologist has found it to be of another patient",
    "impossible_date": "its date, {day}, is {why:term}",
    "undated": "a scan is undated",
    "no_patient_id": "the Patient ID is empty or holds a wildcard",
    "archive_late": "the archive did not answer in time",
    "query_failed": "{cause}",
    "retrieval_failed": "{cause}",
    "erased": "it was erased here",
    "artifact_damaged": "its images are no longer here, and a file that was kept of them is damaged",
    "prior_analysis_failed": "it could not be analysed, since the attempt ended with this error: {cause}",
    "no_chest_ct": "the study has no chest CT",
    "chest_not_confirmed": "{cause}",
    "configuration_rule": "a rule in the configuration",
    "images_rejected": "its images were rejected",
    "images_moved": "its images were moved to another study",
    "moved_by_archive": "the archive has moved it to another patient",
    "nothing_sent": "the archive sent none of its images",
    "other_patient_sent": "the archive sent another patient's images",
    "rule": "{name}{numbers}",
    "reading": "{name}{numbers}, by Perinode's reading where the guideline is silent",
    "category": "Lung-RADS {category}: {rule}",
    "advice": "{guideline:term}: {rule}. {action}",
    "final_category": "a radiologist's final category",
    "borderline_type": "The type is borderline: as {type:term} it would be Lung-RADS {category}",
    "mural_nodule": "mural nodule of a cyst, {rule}",
    "too_early": "this scan came too early to change the follow-up that began on {day}",
    "growth_since": "up by {mm:g} mm since {day}",
    "doubling_since": "doubling in {days} days since {day}",
    "not_found_now": "it was not found on this scan, and keeps its last result",
    "resolved": "the nodule has resolved",
    "suggest_4x": "It {sign:term}; if a radiologist agrees, it is 4X",
    "suggest_shape": "It seems smooth and juxtapleural; if a radiologist confirms the shape, it is 2",
    "suggest_infection": "It appeared within {days} days; if a radiologist takes it for infection, it is 0",
    "suggest_many_new": "There are {count} new nodules. If they suggest infection, a radiologist may give Lung-RADS 0.",
    "suggest_priors_awaited": "While a prior is being located, a radiologist may give Lung-RADS 0.",
    "complete_the_scan": "Incomplete: obtain priors or rescan the missing lung",
    "obtain_priors": "Incomplete: compare with the prior CT",
    "ct_after_infection": "Low-dose CT in 1 to 3 months",
    "ct_in_months": "Low-dose CT in {months} months",
    "ct_or_pet": "Low-dose CT in 3 months; PET/CT may be used if the solid part is 8 mm or more",
    "work_up": "Diagnostic CT, PET/CT, tissue sampling or referral",
    "ct_as_planned": "CT on the date that was already set",
    "ct_as_if_stable": "CT no later than it would be due without the increase",
    "ct_to_find_it": "CT in 3 months, unless a radiologist settles the match",
    "ct_in": "CT in {months} months",
    "ct_at": "CT {months} months after the first scan of this follow-up",
    "no_follow_up": "No routine follow-up",
    "with_the_others": "No follow-up of its own",
    "discharge": "Discharge from follow-up",
    "back_to_screening": "No nodule needs an earlier scan: screening CT in 12 months",
    "individual_plan": "Refer for an individual plan, such as bronchoscopy",
    "fleischner_does_not_apply": "Fleischner 2017 does not apply: the treating physician decides the follow-up",
    "optional_ct": "No routine follow-up; if at high risk, optional CT in 12 months",
    "optional_later_ct": "No routine follow-up; CT at {months} months from the first scan is optional",
    "suspicious": "Suspicious: consider PET/CT, tissue sampling or resection",
    "two_cts": "CT in {earliest} to {latest} months, then at 18 to 24 months (optional if at low risk)",
    "ct_pet_or_sampling": "Consider CT in 3 months, PET/CT or tissue sampling",
    "ct_for_core": "CT in 3 to 6 months, and work-up if the core persists",
    "ct_every_two_years": "CT in 6 to 12 months, then every 2 years until 5 years",
    "ct_yearly": "CT in 3 to 6 months, then yearly for 5 years",
    "ct_until_five_years": "CT in {months} months, and no later than 5 years from the first scan",
    "ct_then_by_worst": "CT in 3 to 6 months, then manage by the most suspicious nodule",
    "ct_then_at_two_and_four_years": "CT in 3 to 6 months; if stable, consider CT at 2 and 4 years",
    "pet_ct_then_herder": "PET-CT, then assess the risk with Herder's model",
    "biopsy": "Consider image-guided biopsy",
    "excise_or_treat": "Excision or non-surgical treatment",
    "definitive_work_up": "Work-up with a view to definitive treatment",
    "biopsy_or_surveillance": "Biopsy or further CT surveillance, as the patient prefers",
    "consider_discharge": "Consider discharge; otherwise CT in 12 months",
    "favour_resection": "Favour resection or non-surgical treatment over surveillance",
    "surveil_biopsy_or_resect": "Discuss CT surveillance, biopsy or resection with the patient",
    "first_screening": "First screening CT",
    "ct_unless_reported_sooner": "Low-dose CT in 12 months, unless the radiologist's report says sooner",
    "review_or_repeat": "The scan could not be used: review it, or repeat it",
    "chase_outcome": "Referred: obtain and record the outcome",
    "record_outcome": "Treated: obtain and record the diagnosis",
    "scanned_after_leaving": "Scanned after leaving: record whether the patient is back. The scan asks for: {action}",
    "too_old": "over {years} years old",
    "too_young": "under {years} years old",
    "smoke_free": "smoke-free for over {years} years",
    "never_smoked": "never smoked",
    "few_pack_years": "under {pack_years} pack-years",
    "eligible_until": "{cause} from {day}",
    "not_recorded": "the record lacks {what}",
    "step_size": "measures {long_mm:.1f} x {short_mm:.1f} mm",
    "step_type": "{type:term}",
    "step_margin": "{margin:term} margin",
    "step_lobe": "{level} lobe",
    "step_new": "new",
    "step_uncertain": "change uncertain",
    "step_shrunk": "has shrunk",
    "step_stable": "unchanged for {days:span}",
    "step_stable_so_far": "unchanged for {days:span} so far",
    "step_too_soon": "too soon to tell after {days:span}",
    "step_grew": "grew from {then_mm:.1f} to {now_mm:.1f} mm in {days:span}",
    "step_grew_denser": "grew from {then_mm:.1f} to {now_mm:.1f} mm, and in its solid part, in {days:span}",
    "step_denser": "its solid part grew in {days:span}",
    "step_volume": "grew by {percent}% in volume in {days:span}",
    "step_mass": "gained mass in {days:span}",
    "step_factor": "{factor} {value:term}",
    "step_history": "{factor:term}",
    "step_image": "the image model's view of it and the lung around it",
    "step_benign": "{sign:term}, by rule",
    "class_above_category": "The probability suggests more than Lung-RADS {category} does, since it weighs "
    "more than size; the guideline alone sets the follow-up",
    "stable_two_years": "Not high risk: solid and stable for two years",
    "fast_doubling": "High risk: volume doubles in under {days} days",
    "not_low_risk": "Not low risk: {cause}",
    "is_growing": "it is growing",
    "poor_outline": "its outline is uncertain",
    "category_too_high": "it is Lung-RADS {category}",
    "long_axis_untrained": "its long axis is outside the {low:g} to {high:g} mm that the model learned from",
    "slices_untrained": "the slice spacing is outside the {low:g} to {high:g} mm that the model learned from",
    "unlike_training": "it looks unlike the nodules that the model learned from",
    "implausible_swing": "Implausible swing: the probability went from {before:.1%} to {after:.1%} "
    "without growth; check the match and the outlines",
    "assumed_age": "age 62",
    "assumed_sex": "sex midway between female and male",
    "assumed_upper_lobe": "an average lobe",
    "assumed_nodule_count": "four nodules, for Brock",
    "assumed_family_history": "no family history of lung cancer",
    "assumed_emphysema": "no emphysema",
    "cut_off": "The nodule reaches the edge of the scan, so it may be larger",
    "discordant": "Volume and diameter disagree; compare the outlines",
    "fat": "It seems to hold fat; if a radiologist agrees, it is benign",
    "in_airway": "It seems to lie in an airway; once a radiologist says which, size does not decide the follow-up",
    "insisted": "It does not look like a nodule, and was measured at a radiologist's word",
    "outline_disagrees": "The mark's outline disagrees with the images, in which Perinode measures {volume_mm3:,} mm3",
    "opacity_pattern": "It looks like {pattern:pattern}, to which a nodule's probability does not apply",
    "opacity_not_compared": "the size of an opacity is not compared between scans",
    "opacity_not_segmented": "It has no probability or category until a radiologist accepts it as a nodule",
    "outline_unsupported": "The mark's outline disagrees with the images, in which Perinode finds no such nodule",
    "found_by": "It was marked by {maker}, and no reader has confirmed it",
    "reader_size": "The size is the reader's; Perinode measures {long_mm:.1f} x {short_mm:.1f} mm",
    "reader_length": "The reader measured one axis, as {mm:.1f} mm",
    "reader_type": "The type is the reader's; Perinode takes it for {type:term}",
    "reader_core": "The solid core is the reader's; Perinode measures {mm:.1f} mm",
    "reader_lobe": "The lobe is the reader's; Perinode places it in the {place}",
    "reader_margin": "The margin is the reader's; Perinode takes it for {margin:term}",
    "set_apart": "A radiologist has split or joined its outline, which is then compared with no other scan's",
    "growth_by_our_sizes": "Change compares Perinode's own measurements of both scans, not the reader's",
    "exempt": "No probability, class or Lung-RADS is given, because {cause}.",
    "guideline_does_not_apply": "{guideline:term} does not apply, so the treating physician decides the follow-up.",
    "significant_finding": "Significant finding other than lung cancer (S): {finding}.",
    "has_lung_cancer": "the patient has a recorded lung cancer",
    "under_age": "the patient is under {years}",
    "screening": "This CT was taken to be a screening examination, because {cause}.",
    "incidental": "This CT was taken to be outside screening, because {cause}.",
    "priors_unchecked": "Priors were not checked: {cause}.",
    "nothing_found": "No nodule was found or flagged. That does not mean that the scan is normal.",
    "nothing_analysed": "No nodule was analysed. That does not mean that the scan is normal.",
    "too_many_opacities": "There are too many opacities to list, as in diffuse disease. "
    "Only the largest are shown, and any that may be new or larger.",
    "unconfirmed_finds": "Unconfirmed nodules were found by the software, and no reader has marked them.",
    "date_not_believed": "This scan is treated as undated: {cause}.",
    "dates_disagree": "A scan is dated both {used} and {other}, and {used} was used.",
    "objects_set_apart": "Objects of another patient in this study were set apart: {count}.",
    "prior_incomplete": "Marks on the prior of {day} may be missing: {cause}.",
    "purpose_stated": "a person said so",
    "purpose_assumed": "that is assumed unless stated",
    "purpose_ruled": "the site's settings said so when it came",
    "purpose_described": "its description says so",
    "enrolled": "the patient is in the screening programme",
    "nothing_against": "nothing speaks against it",
    "other_protocol": "its protocol is another one ({word})",
    "other_region": "it was made of another region",
    "far_beyond_chest": "it is {mm} mm long, far beyond the chest",
    "dose_too_high": "CTDIvol is over the {mgy:g} mGy for a patient of average size",
    "slices_too_thick": "slices are over {mm:g} mm thick",
    "slices_too_far_apart": "slices are further apart than they are thick",
    "voltage_outside_limits": "the tube voltage is outside {low} to {high} kV",
    "contrast_given": "intravenous contrast was given",
    "other_kernel": "kernel ({then} then, {now} now)",
    "other_sharpness": "sharpness",
    "other_thickness": "slice thickness ({then:g} mm then, {now:g} mm now)",
    "other_dose": "dose ({then} mGy then, {now} mGy now)",
    "other_noise": "noise ({then} HU then, {now} HU now)",
    "contrast_only_then": "contrast (given only then)",
    "contrast_only_now": "contrast (given only now)",
    "sharp_kernel": "the kernel is sharp",
    "noisy": "the images are noisy",
    "too_thick_to_grade": "the slices are over {mm:g} mm thick",
    "enhanced": "contrast was given",
    "not_inflated": "the lungs are not fully inflated",
    "lung_missing": "part of the lungs is missing",
}


class _ReasonFormatter(Formatter):
    """Formats nested reasons, and adds the format specs `span` (days), `pattern` and `term`."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        if isinstance(value, Reason):
            return format_reason(value)
        if format_spec == "span":
            return _format_duration(value)
        if format_spec == "pattern":
            return PATTERN_NAMES[value]
        if format_spec == "term":
            return TERMS.get(value, value) if isinstance(value, str) else f"{value:g}"
        return format(value, format_spec)


def _format_duration(days: int) -> str:
    months = round(days / 30.44)
    if months and months % 12 == 0:
        return format_count(months // 12, "year")
    return format_count(days, "day") if days < 60 else format_count(months, "month")


def format_reason(reason: Reason | None) -> str:
    """Return the English text of `reason`, or "" for None."""
    if reason is None:
        return ""
    formatter, values = _ReasonFormatter(), reason.values
    if reason.code in ("rule", "reading"):
        # Zero values are omitted, such as the months of follow-up at a first scan.
        facts = [
            formatter.format(template, values[name])
            for name, template in _RULE_FACTS.items()
            if values.get(name)
        ]
        values = values | {"numbers": f" ({'; '.join(facts)})" if facts else ""}
    return formatter.vformat(REASON_MESSAGES[reason.code], (), values)


def format_input_error(error: InputError) -> str:
    """Return the text of the reason that `error` carries."""
    return format_reason(get_error_reason(error))
