"""The columns of risk factors, which cohorts and tables of reported nodules share."""

from agent.tabular.rows import SEXES, Row
from cadcore.findings import RiskFactors

FACTOR_COLUMNS = frozenset(RiskFactors.model_fields)


def parse_risk_factors(row: Row) -> RiskFactors:
    """Parse the risk factor columns of `row`. An empty or absent cell gives None."""
    count = row.parse_number("nodule_count", 1, 1000)
    return RiskFactors(
        age=row.parse_number("age", 0, 120),
        sex=row.parse_choice("sex", SEXES),
        upper_lobe=row.parse_bool("upper_lobe"),
        nodule_count=None if count is None else round(count),
        family_history=row.parse_bool("family_history"),
        emphysema=row.parse_bool("emphysema"),
        pack_years=row.parse_number("pack_years", 0, 400),
    )
