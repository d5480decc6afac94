"""A configuration file uses the documented keys, and never the field names of the code."""

from operator import attrgetter

import pytest

from agent.config import load_config
from cadcore.errors import InputError

# The table, the key, a value that is not the default, and the attribute that receives it.
ALIASED_KEYS = [
    ("analysis", "finder", False, "analysis.detector_enabled"),
    ("analysis", "quiet_seconds", 3, "analysis.debounce_seconds"),
    ("analysis", "patience_seconds", 3, "analysis.series_timeout_seconds"),
    ("priors", "others", 3, "priors.unspecified_region_limit"),
    ("storage", "keep_days", 3, "storage.retention_days"),
    ("poll", "every_seconds", 3, "poll.interval_seconds"),
    ("backfill", "studies_an_hour", 3, "backfill.studies_per_hour"),
    ("backup", "keep", 3, "backup.retention_count"),
]
for_each_key = pytest.mark.parametrize(("table", "key", "value", "attribute"), ALIASED_KEYS)


def load_text(directory, text):
    (directory / "perinode.toml").write_text(f'data_dir = "data"\n{text}\n')
    return load_config(directory / "perinode.toml")


def load_setting(directory, table, key, value):
    required_keys = 'folder = "backups"\n' if table == "backup" else ""
    return load_text(directory, f"[{table}]\n{required_keys}{key} = {str(value).lower()}")


@for_each_key
def test_config_maps_documented_key_to_field(tmp_path, table, key, value, attribute):
    assert attrgetter(attribute)(load_setting(tmp_path, table, key, value)) == value


@for_each_key
def test_config_rejects_field_name_as_key(tmp_path, table, key, value, attribute):
    field_name = attribute.split(".")[1]
    with pytest.raises(InputError, match=f"unknown key `{field_name}`"):
        load_setting(tmp_path, table, field_name, value)


@for_each_key
def test_config_error_quotes_documented_key(tmp_path, table, key, value, attribute):
    with pytest.raises(InputError, match=rf"{table}\.{key}: "):
        load_setting(tmp_path, table, key, -1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[backup]", r"backup\.folder: Field required"),
        ('[backup]\ndirectory = "backups"', "unknown key `directory`; use folder, at, keep"),
        ("[screening]", "unknown key `screening`"),
        ("[programme]\nattempts_before_lost = 0", r"programme\.attempts_before_lost: "),
        ("[analysis]\npatience_second = 1", "did you mean `patience_seconds`"),
        ("[analysis]\nfinder = true\nFINDER = true", "key `finder` is given twice"),
    ],
)
def test_config_error_names_keys_as_in_file(tmp_path, text, expected):
    with pytest.raises(InputError, match=expected):
        load_text(tmp_path, text)
