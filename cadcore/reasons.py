"""Why a finding is what it is: a code with its values. `agent.reporting` formats it as text."""

from typing import Literal

from cadcore.base_model import FrozenModel
from cadcore.errors import InputError

Code = Literal[
    # A peer's or a file's own fault, or a sentence that an earlier release stored.
    "text",
    # Annotations.
    "outside_scan",
    "no_nodule",
    "not_in_lung",
    "too_large",
    "labelled_otherwise",
    "empty_outline",
    "other_breath",
    "other_patients_mark",
    "nothing_on_key_image",
    "other_frame_of_reference",
    "images_purged",
    "marked_on_prior",
    # Matching and change.
    "place_not_covered",
    "place_not_found",
    "not_ruled_out",
    "better_match",
    "other_images_purged",
    "change_uncertain",
    "outline_unreliable",
    "only_outline_grew",
    "increase_unconfirmed",
    "no_prior_checked",
    # Priors.
    "not_earlier",
    "no_ct",
    "no_lungs",
    "withdrawn",
    "ignored_by_rule",
    "beyond_limit",
    "too_many_images",
    "too_few_images",
    "not_in_archive",
    "doubtful_patient",
    "other_patient",
    "impossible_date",
    "undated",
    "no_patient_id",
    "archive_late",
    "nothing_sent",
    "other_patient_sent",
    "query_failed",
    "retrieval_failed",
    "erased",
    "artifact_damaged",
    "prior_analysis_failed",
    # Why a study is ignored.
    "no_chest_ct",
    "chest_not_confirmed",
    "configuration_rule",
    "images_rejected",
    "images_moved",
    "moved_by_archive",
    # Guidelines. A rule of a table brings its name and the numbers that met it.
    "rule",
    "reading",
    "category",
    "advice",
    "final_category",
    "borderline_type",
    "mural_nodule",
    "too_early",
    "growth_since",
    "doubling_since",
    "not_found_now",
    "resolved",
    # What a radiologist is asked to look at.
    "suggest_4x",
    "suggest_shape",
    "suggest_infection",
    "suggest_many_new",
    "suggest_priors_awaited",
    # Next steps.
    "complete_the_scan",
    "obtain_priors",
    "ct_after_infection",
    "ct_in_months",
    "ct_or_pet",
    "work_up",
    "ct_as_planned",
    "ct_as_if_stable",
    "ct_to_find_it",
    "ct_in",
    "ct_at",
    "no_follow_up",
    "with_the_others",
    "discharge",
    "back_to_screening",
    "individual_plan",
    "fleischner_does_not_apply",
    "optional_ct",
    "optional_later_ct",
    "suspicious",
    "two_cts",
    "ct_pet_or_sampling",
    "ct_for_core",
    "ct_every_two_years",
    "ct_yearly",
    "ct_until_five_years",
    "ct_then_by_worst",
    "ct_then_at_two_and_four_years",
    "pet_ct_then_herder",
    "biopsy",
    "excise_or_treat",
    "definitive_work_up",
    "biopsy_or_surveillance",
    "consider_discharge",
    "favour_resection",
    "surveil_biopsy_or_resect",
    "first_screening",
    "ct_unless_reported_sooner",
    "review_or_repeat",
    "chase_outcome",
    "record_outcome",
    "scanned_after_leaving",
    # Eligibility.
    "too_old",
    "too_young",
    "smoke_free",
    "never_smoked",
    "few_pack_years",
    "eligible_until",
    "not_recorded",
    # Probability and triage.
    "step_size",
    "step_type",
    "step_margin",
    "step_lobe",
    "step_new",
    "step_uncertain",
    "step_shrunk",
    "step_stable",
    "step_stable_so_far",
    "step_too_soon",
    "step_grew",
    "step_grew_denser",
    "step_denser",
    "step_volume",
    "step_mass",
    "step_factor",
    "step_history",
    "step_image",
    "step_benign",
    "class_above_category",
    "stable_two_years",
    "fast_doubling",
    "not_low_risk",
    "is_growing",
    "poor_outline",
    "category_too_high",
    "long_axis_untrained",
    "slices_untrained",
    "unlike_training",
    "implausible_swing",
    "assumed_age",
    "assumed_sex",
    "assumed_upper_lobe",
    "assumed_nodule_count",
    "assumed_family_history",
    "assumed_emphysema",
    # Cautions about a nodule.
    "cut_off",
    "discordant",
    "fat",
    "in_airway",
    "insisted",
    "outline_disagrees",
    "outline_unsupported",
    "opacity_not_segmented",
    "opacity_pattern",
    "opacity_not_compared",
    "found_by",
    "reader_size",
    "reader_length",
    "reader_type",
    "reader_core",
    "reader_lobe",
    "reader_margin",
    "set_apart",
    "growth_by_our_sizes",
    # Notes on an examination.
    "exempt",
    "guideline_does_not_apply",
    "significant_finding",
    "has_lung_cancer",
    "under_age",
    "screening",
    "incidental",
    "priors_unchecked",
    "nothing_found",
    "nothing_analysed",
    "unconfirmed_finds",
    "too_many_opacities",
    "date_not_believed",
    "dates_disagree",
    "objects_set_apart",
    "prior_incomplete",
    # Why it is screening, or is not.
    "purpose_stated",
    "purpose_assumed",
    "purpose_ruled",
    "purpose_described",
    "enrolled",
    "nothing_against",
    "other_protocol",
    "other_region",
    "far_beyond_chest",
    # Technique.
    "dose_too_high",
    "slices_too_thick",
    "slices_too_far_apart",
    "voltage_outside_limits",
    "contrast_given",
    "other_kernel",
    "other_sharpness",
    "other_thickness",
    "other_dose",
    "other_noise",
    "contrast_only_then",
    "contrast_only_now",
    # Why emphysema is not graded.
    "sharp_kernel",
    "noisy",
    "too_thick_to_grade",
    "enhanced",
    "not_inflated",
    "lung_missing",
]


class Reason(FrozenModel):
    """A code and the values that its message needs. Both are stored, so neither is ever renamed."""

    code: Code
    values: dict[str, "Reason | int | float | str | None"] = {}


def make_reason(code: Code, /, **values: Reason | float | str | None) -> Reason:
    """Build the reason `code` with `values`."""
    return Reason(code=code, values=values)


def filter_reasons(*candidates: tuple[object, Reason]) -> tuple[Reason, ...]:
    """Return the reason of each `(condition, reason)` pair whose condition is true."""
    return tuple(reason for condition, reason in candidates if condition)


class NotAnalysedError(InputError):
    """A seed or an annotation cannot be analysed, for `reason`."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


def get_error_reason(error: InputError) -> Reason:
    """Return the reason that `error` carries, or else its message as a `text` reason."""
    return (
        error.reason
        if isinstance(error, NotAnalysedError)
        else make_reason("text", text=str(error))
    )
