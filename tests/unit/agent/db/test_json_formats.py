"""Versioned JSON in the database loses no field."""

import json

import pytest
from pydantic import ValidationError

from agent.db import json_schemas
from agent.db.event_types import EVENT_PAYLOAD_SCHEMA
from agent.db.nodules import OBSERVATION_SCHEMA
from agent.pipeline.analysis.loading.anatomy_cache import ANATOMY_SCHEMA, DETECTION_SCHEMA
from agent.pipeline.analysis.requests import MEASURED_STUDY_SCHEMA
from agent.screening.imports.queue import IMPORT_CHUNK_SCHEMA
from cadcore.errors import InputError
from cadcore.guidelines.lung_rads import make_final_recommendation
from tests.support.environment import RELEASES

RECOMMENDATION = make_final_recommendation("3", None)
STORED_SCHEMAS = {
    **{
        name: value
        for name, value in vars(json_schemas).items()
        if isinstance(value, json_schemas.VersionedSchema)
    },
    "EVENT_PAYLOAD_SCHEMA": EVENT_PAYLOAD_SCHEMA,
    "OBSERVATION_SCHEMA": OBSERVATION_SCHEMA,
    "MEASURED_STUDY_SCHEMA": MEASURED_STUDY_SCHEMA,
    "ANATOMY_SCHEMA": ANATOMY_SCHEMA,
    "DETECTION_SCHEMA": DETECTION_SCHEMA,
    "IMPORT_CHUNK_SCHEMA": IMPORT_CHUNK_SCHEMA,
}


def collect_model_fields(schema, fields_by_model):
    """Add each model anywhere in a pydantic core `schema`, with whether each JSON key is required."""
    if isinstance(schema, dict) and schema.get("type") == "model":
        fields_by_model[schema["cls"].__name__] = {
            field.alias or name: field.is_required()
            for name, field in schema["cls"].model_fields.items()
        }
    for child in schema.values() if isinstance(schema, dict) else schema:
        if isinstance(child, dict | list):
            collect_model_fields(child, fields_by_model)
    return fields_by_model


def test_schema_loads_what_it_dumps():
    text = json_schemas.RECOMMENDATION_SCHEMA.dump(RECOMMENDATION)
    assert json_schemas.RECOMMENDATION_SCHEMA.load(text) == RECOMMENDATION


def test_schema_refuses_unknown_field():
    text = json_schemas.RECOMMENDATION_SCHEMA.dump(RECOMMENDATION).replace(
        '"rule"', '"urgency":1,"rule"'
    )
    with pytest.raises(ValidationError, match="urgency"):
        json_schemas.RECOMMENDATION_SCHEMA.load(text)


def test_schema_refuses_newer_version():
    text = json_schemas.RECOMMENDATION_SCHEMA.dump(RECOMMENDATION).replace(
        '"version":1', '"version":2'
    )
    with pytest.raises(InputError, match="a newer release"):
        json_schemas.RECOMMENDATION_SCHEMA.load(text)


@pytest.mark.parametrize("name", STORED_SCHEMAS)
def test_schema_keeps_the_fields_of_its_version(name):
    """To drop, rename or require a field, add an upgrade to its schema and list the new version."""
    stored_schema = STORED_SCHEMAS[name]
    released = json.loads((RELEASES / "formats.json").read_text())
    stored_schema._adapter.rebuild()
    current = collect_model_fields(stored_schema._adapter.core_schema, {})
    for model, fields in released[f"{name} {stored_schema.version}"].items():
        required = {field for field, is_required in current[model].items() if is_required}
        assert required <= set(fields.split()) <= current[model].keys(), model
