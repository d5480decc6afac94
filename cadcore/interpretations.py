"""What only a radiologist can assess. The software may suggest these values, and never sets them."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints

from cadcore.base_model import FrozenModel

LesionKind = Literal[
    "ordinary",
    "fat",
    "benign_calcium",
    "juxtapleural",
    "subsegmental_airway",
    "central_airway",
    "secretions",
    "thick_walled_cyst",
    "multilocular_cyst",
    "unclassified_cyst",
]
Suspicion = Literal[
    "spiculation", "enlarged_nodes", "metastases", "doubling", "lobulated_or_cystic", "other"
]
CystChange = Literal["wall", "loculation"]
Incomplete = Literal["priors_awaited", "not_assessable", "infection"]
PatientRisk = Literal["low", "high"]
CoronaryCalcium = Literal["none", "mild", "moderate", "severe"]
Exclusion = Literal["other_cancer", "immunosuppression"]
MAX_FINDING_LENGTH = 300
FindingText = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=MAX_FINDING_LENGTH)
]


class NoduleInterpretation(FrozenModel):
    """A radiologist's interpretation of one nodule on one scan."""

    kind: LesionKind | None = None
    suspicious: tuple[Suspicion, ...] = ()
    cyst_change: CystChange | None = None
    infection: bool = False
    # Herder's probability after PET-CT, which BTS goes by.
    herder_percent: Annotated[float, Field(ge=0, le=100)] | None = None

    def keep_persistent_fields(self) -> Self:
        """Return a copy with only the fields that also apply to later scans."""
        return type(self)(kind=self.kind, herder_percent=self.herder_percent)


class ExaminationInterpretation(FrozenModel):
    """A radiologist's interpretation of an examination as a whole."""

    incomplete: Incomplete | None = None
    # Other than lung cancer. It adds the modifier S.
    significant_finding: FindingText = ""
    coronary_calcium: CoronaryCalcium | None = None
    # These two are Fleischner's.
    risk: PatientRisk | None = None
    exclusion: Exclusion | None = None

    @property
    def significant(self) -> str:
        """The text of all findings that add the modifier S, or an empty string."""
        is_significant = self.coronary_calcium in ("moderate", "severe")
        calcium = f"{self.coronary_calcium} coronary calcium" if is_significant else ""
        return "; ".join(filter(None, (self.significant_finding.rstrip("."), calcium)))

    def keep_persistent_fields(self) -> Self:
        """Return a copy with only the fields that also apply to later scans."""
        return type(self)(risk=self.risk, exclusion=self.exclusion)
