"""Features from outside the nodule's window: lung density, risk factors and growth."""

import numpy as np

from cadcore.features.family import Feature, FeatureFamily
from cadcore.findings import Density, Growth, RiskFactors

LUNG = FeatureFamily(
    "lung",
    "Attenuation of both lungs, and of the nodule's lobe. Missing when the image is a crop.",
    (
        Feature("mean_hu", "mean lung attenuation", unit="HU"),
        Feature("sd_hu", "SD of lung attenuation", unit="HU"),
        Feature("air_ml", "air volume", unit="ml"),
        Feature("tissue_ml", "tissue volume", unit="ml"),
        Feature("share_below_950", "share below -950 HU"),
    ),
    None,
    ("lungs", "lobe"),
)
PATIENT = FeatureFamily(
    "risk_factors",
    "From the cohort's columns, the DICOM header or the coordinator's records.",
    (
        Feature("age", "age", unit="years"),
        Feature("sex", "female sex"),
        Feature("upper_lobe", "upper lobe"),
        Feature("nodule_count", "number of nodules"),
        Feature("family_history", "family history of lung cancer"),
        Feature("emphysema", "emphysema"),
        Feature("pack_years", "pack-years"),
    ),
    None,
    ("patient",),
)
CHANGE = FeatureFamily(
    "change",
    "Yearly rates since the prior. In a cohort, these are columns of the same names.",
    (
        Feature("volume_doublings_per_year", "growth in volume", unit="1/year"),
        Feature("mass_doublings_per_year", "growth in mass", unit="1/year"),
        Feature("diameter_mm_per_year", "growth in diameter", unit="mm/year"),
        Feature("core_mm_per_year", "growth of the solid core", unit="mm/year"),
    ),
    None,
    ("change",),
)


def get_density_features(region: str, density: Density | None) -> dict[str, float]:
    """Return the features of `density` for `region`, which is `lungs` or `lobe`."""
    names = [feature.name for feature in LUNG.features] if density else []
    return {f"{region}.{name}": getattr(density, name) for name in names}


def get_patient_features(factors: RiskFactors) -> dict[str, float]:
    """Return a `patient.` feature for each known risk factor."""
    return {
        f"patient.{name}": float(value == "female" if name == "sex" else value)
        for name, value in factors
        if value is not None
    }


def compute_change_features(growth: Growth | None) -> dict[str, float]:
    """Return the `change.` features: `growth` as yearly rates."""
    if growth is None or not growth.days:
        return {}
    amounts = (
        np.log2(1 + growth.volume_percent / 100),
        np.log2(1 + max(growth.mass_percent, -99) / 100),
        growth.diameter_mm,
        growth.solid_core_mm,
    )
    return {
        f"change.{feature.name}": float(amount * 365.25 / growth.days)
        for feature, amount in zip(CHANGE.features, amounts, strict=True)
    }
