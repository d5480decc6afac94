"""The immutable pydantic base class, and a NumPy array type that serializes to JSON."""

import base64
import io
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, GetPydanticSchema
from pydantic_core import core_schema


def _serialize_array(array: NDArray[Any]) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return base64.b64encode(zlib.compress(buffer.getbuffer(), 1)).decode()


def _deserialize_array(value: Any) -> NDArray[Any]:
    if isinstance(value, str):
        value = np.load(io.BytesIO(zlib.decompress(base64.b64decode(value))), allow_pickle=False)
    return np.asarray(value)


_ARRAY_SCHEMA = core_schema.no_info_plain_validator_function(
    _deserialize_array,
    serialization=core_schema.plain_serializer_function_ser_schema(
        _serialize_array, when_used="json"
    ),
)
Array = Annotated[NDArray[Any], GetPydanticSchema(lambda _type, _handler: _ARRAY_SCHEMA)]


class FrozenModel(BaseModel):
    """Base class of immutable records that are validated at construction."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_inf_nan="constants",
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **values: Any) -> Self:
        """Return a validated copy with the fields in `values` replaced."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**fields | values)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy. Unlike pydantic's own method, this one validates `update`."""
        return super().model_copy(deep=deep).replace(**update or {})
