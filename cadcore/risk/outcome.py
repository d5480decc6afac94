"""The outcome model: a regression on NLST's cancer diagnoses, and the base of every probability."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, get_args

import numpy as np
from pydantic import Field

from cadcore.base_model import Array, FrozenModel

ReportedType = Literal["solid", "part_solid", "non_solid", "other"]
Margin = Literal["smooth", "poorly_defined", "spiculated"]
LobeLevel = Literal["lower", "middle", "upper"]

# Knots of the size spline. It is flat beyond them, so nothing scores below NLST's smallest nodules.
KNOTS_MM = (3.0, 5.0, 7.0, 10.0, 15.0, 25.0, 50.0)
MAX_LOG_GROWTH = 0.7
_LOG_KNOTS = np.log(KNOTS_MM)
_DEFAULT_AXIS_RATIO = 0.8
_CHOICES = (get_args(ReportedType), get_args(Margin), get_args(LobeLevel))


class ChangeTerms(NamedTuple):
    """The weight, from 0 to 1, of each of NLST's comparisons. All zero is a baseline scan."""

    new: float = 0
    stable: float = 0
    growing: float = 0
    uncertain: float = 0
    # These three are NaN if unknown. `log_growth` is the log of the diameter ratio over a year.
    denser: float = 0
    log_growth: float = 0
    second_stable_year: float = 0

    def interpolate(self, target: "ChangeTerms", fraction: float) -> "ChangeTerms":
        """Return the terms at `fraction` of the way to `target`."""
        return ChangeTerms(*(a + fraction * (b - a) for a, b in zip(self, target, strict=True)))


class NlstVariables(NamedTuple):
    """A nodule as NLST's radiologists reported it. None is imputed with the NLST mean."""

    long_axis_mm: float | None
    short_axis_mm: float | None = None
    type: ReportedType | None = None
    margin: Margin | None = None
    level: LobeLevel | None = None
    change_terms: ChangeTerms = ChangeTerms()


def encode_inputs(nodules: Sequence[NlstVariables]) -> Array:
    """Return one numeric row for each of `nodules`, with NaN for unknown values."""
    long, short, *choices, change_terms = zip(*nodules, strict=True)
    lengths = np.array(long, float)
    widths = np.array(short, float)
    widths = np.where(np.isnan(widths), _DEFAULT_AXIS_RATIO * lengths, widths)
    # The log diameter of the sphere with the volume of that spheroid.
    size = (np.log(np.maximum(lengths, widths)) + 2 * np.log(np.minimum(lengths, widths))) / 3
    columns = [np.interp(size, _LOG_KNOTS, basis) for basis in np.eye(len(KNOTS_MM))]
    for values, names in zip(choices, _CHOICES, strict=True):
        index = {name: float(position) for position, name in enumerate(names)}
        codes = np.array([index.get(value, np.nan) for value in values])
        columns += [np.where(np.isnan(codes), np.nan, codes == n) for n in range(1, len(names))]
    return np.column_stack([*columns, np.array(change_terms, float)])


def build_design_matrix(inputs: Array, input_means: Array) -> Array:
    """Impute missing `inputs` with `input_means`, and append the interaction terms.

    The last three means are over the nodules to which that input applies.
    """
    *_, stable, growing, _uncertain = inputs[:, :-3].T
    defaults = np.tile(input_means, (len(inputs), 1))
    defaults[:, -3:] *= np.column_stack([growing, growing, stable])
    imputed = np.where(np.isnan(inputs), defaults, inputs)
    curve, subsolid = imputed[:, : len(KNOTS_MM)], imputed[:, len(KNOTS_MM) :][:, :2]
    changes = imputed[:, -len(ChangeTerms._fields) :][:, :3]
    # Interactions: change matters less in a large nodule, and stability less in a subsolid one.
    centred_log_size = curve @ (_LOG_KNOTS.clip(_LOG_KNOTS[1], _LOG_KNOTS[-2]) - _LOG_KNOTS[3])
    by_type = (subsolid[:, :, None] * changes[:, None, :2]).reshape(len(imputed), -1)
    return np.column_stack([imputed, changes * centred_log_size[:, None], by_type])


def combine_examination_hazards(hazards: Array, examinations: Array) -> Array:
    """Return each examination's hazard: the root sum of squares of its nodules' `hazards`.

    That is less than their sum, because the nodules of one patient are not independent.
    """
    return np.asarray(np.sqrt(np.bincount(examinations, hazards**2)))


def combine_examination_probabilities(probabilities: Array, examinations: Array) -> Array:
    """Return each examination's probability, which is at least that of its worst nodule.

    `examinations` holds the examination index of each nodule.
    """
    return np.asarray(
        -np.expm1(-combine_examination_hazards(-np.log1p(-probabilities), examinations))
    )


class OutcomeModel(FrozenModel):
    """The coefficients in `outcome.json`."""

    format: Literal[1] = 1
    input_means: Annotated[tuple[float, ...], Field(alias="usual")]
    # Coefficients for the logit of a lung cancer diagnosis within two years.
    weights: tuple[float, ...]
    covariance: Array
    # Coefficients for a diagnosis in the following three years, given none before.
    later_weights: tuple[float, ...]

    def build_rows(self, nodules: Sequence[NlstVariables]) -> Array:
        """Return the design matrix of `nodules`."""
        return build_design_matrix(encode_inputs(nodules), np.array(self.input_means))

    def predict_logits(self, nodules: Sequence[NlstVariables]) -> Array:
        """Return each nodule's logit of a lung cancer diagnosis within two years."""
        return np.asarray(self.build_rows(nodules) @ self.weights)

    def get_max_logits(
        self, nodules: Sequence[NlstVariables], candidate_terms: Sequence[Sequence[ChangeTerms]]
    ) -> Array:
        """Return each nodule's highest logit over its non-empty sequence in `candidate_terms`."""
        candidates = [
            variables if terms is variables.change_terms else variables._replace(change_terms=terms)
            for variables, nodule_terms in zip(nodules, candidate_terms, strict=True)
            for terms in nodule_terms
        ]
        start_indices = np.cumsum([0, *map(len, candidate_terms)])[:-1]
        return np.asarray(np.maximum.reduceat(self.predict_logits(candidates), start_indices))
