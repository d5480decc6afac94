"""A site model's patient list is keyed, and those of earlier releases still match."""

import pytest

from agent.cohorts.patient_lists import KEY_FILE_VARIABLE, PatientList, encode_patient_list
from cadcore.models import SHIPPED_MODEL_DIRECTORY, load_models
from cadcore.training.folds import hash_patient_id

DIGEST = hash_patient_id("1234567")


@pytest.fixture(autouse=True)
def _key_file(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(tmp_path / "keys" / "training.key"))


def test_patient_list_matches_only_with_its_key(tmp_path, caplog):
    entries = encode_patient_list([DIGEST], tmp_path)
    assert DIGEST not in entries[0]
    assert DIGEST in PatientList(entries) and PatientList(entries).is_readable
    assert hash_patient_id("1234568") not in PatientList(entries)
    (tmp_path / "keys" / "training.key").write_text("0" * 64)
    assert DIGEST not in PatientList(entries) and not PatientList(entries).is_readable
    assert KEY_FILE_VARIABLE in caplog.text


def test_unkeyed_patient_list_matches_without_key():
    assert DIGEST in PatientList([DIGEST]) and PatientList([DIGEST]).is_readable


def test_public_patients_stay_unkeyed(tmp_path, monkeypatch):
    shipped_digest = load_models().risk.patients[0]
    assert shipped_digest in encode_patient_list([DIGEST, shipped_digest], tmp_path)
    assert encode_patient_list([DIGEST], SHIPPED_MODEL_DIRECTORY) == (DIGEST,)
    monkeypatch.setenv(KEY_FILE_VARIABLE, "")
    assert encode_patient_list([DIGEST], tmp_path) == (DIGEST,)


def test_patient_list_is_keyed_even_if_key_cannot_be_stored(tmp_path, caplog):
    (tmp_path / "keys").touch()
    assert DIGEST not in encode_patient_list([DIGEST], tmp_path)
    assert "cannot be created or read" in caplog.text
