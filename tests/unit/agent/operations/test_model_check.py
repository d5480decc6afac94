"""The check of a site's model directory before the node starts."""

import json
import shutil

import pytest

from agent.config import Config
from agent.operations.diagnostics import check_model_files
from cadcore.errors import InputError
from cadcore.models import RISK_FILE, SHIPPED_MODEL_DIRECTORY


def test_model_check_accepts_the_format_that_training_writes(tmp_path):
    shutil.copy(SHIPPED_MODEL_DIRECTORY / RISK_FILE, tmp_path)
    assert check_model_files(Config(data_dir=tmp_path, analysis={"model": tmp_path})) is None


def test_model_check_rejects_an_unknown_format(tmp_path):
    (tmp_path / RISK_FILE).write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format that this release cannot read"):
        check_model_files(Config(data_dir=tmp_path, analysis={"model": tmp_path}))
