"""Whether two sets of demographics are one patient."""

from datetime import date

import pytest

from agent.dicom.patient_identity import PatientIdentity, match_names


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        *[
            (name, True)
            for name in (
                *("MULLER^JOSE", "Mueller^Jose", "José^Müller", "Müller^José^Maria", "Jose Muller"),
                *(
                    "Müller^José^^Dr^Jr",
                    "Müller Jr^José",
                    "Müller^J",
                    "Müller-Lang^José",
                    "Müller, José",
                ),
            )
        ],
        *(
            (name, False)
            for name in ("Müller^Anna", "Schmidt^José", "Miller^Joan", "Müller^Anna^J")
        ),
        ("^^", None),
    ],
)
def test_name_matching_tolerates_only_spelling_variants(other, expected):
    assert match_names("Müller^José", other) is match_names(other, "Müller^José") is expected


@pytest.mark.parametrize(
    ("other", "differences"),
    [
        ({"name": "Married^Ann"}, []),
        ({"name": "Other^Person", "birth_date": None}, ["name"]),
        ({"name": "Other^Person", "birth_date": date(1900, 1, 1)}, ["name"]),
        ({"birth_date": None, "sex": None}, []),
        ({"birth_date": date(1948, 2, 3), "sex": "male"}, ["birth date", "sex"]),
        ({"issuer": "A"}, []),
        ({"issuer": "A", "birth_date": None}, ["issuer"]),
    ],
)
def test_identity_differences_follow_clinical_rule_1(other, differences):
    identity = PatientIdentity(id="7", name="Born^Ann", birth_date=date(1960, 2, 3), sex="female")
    assert identity.find_differences(identity.replace(**other)) == differences
