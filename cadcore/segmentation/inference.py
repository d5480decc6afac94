"""Inference with ONNX networks, and the settings that each file carries."""

import hashlib
from pathlib import Path

import numpy as np
import onnxruntime

from cadcore.base_model import Array, FrozenModel
from cadcore.segmentation.preprocessing import HU_RANGE

# The key of the settings in an ONNX file's metadata.
SETTINGS_KEY = "perinode"


class NetworkSettings(FrozenModel):
    """The input range and the calibration of one network."""

    hu_range: tuple[float, float] = HU_RANGE
    logit_gain: float = 1.0
    logit_offset: float = 0.0

    def calibrate_logit(self, logit: float) -> float:
        """Convert the network's own `logit` to the scale that the shared thresholds assume."""
        return self.logit_gain * logit + self.logit_offset


class Network:
    """An ONNX network. It is single-threaded, because studies are parallelized by process.

    Attributes:
        identity: The file's stem and hash.
        settings: The file's settings. A file of 0.3.0 has none, and gets `legacy_settings`.
    """

    def __init__(self, path: Path, legacy_settings: NetworkSettings | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        # Otherwise each session retains its peak memory, and a memory plan for each input shape.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        weights = path.read_bytes()
        self._session = onnxruntime.InferenceSession(
            weights, options, providers=["CPUExecutionProvider"]
        )
        (self._input,) = self._session.get_inputs()
        self.identity = f"{path.stem} {hashlib.sha256(weights).hexdigest()[:8]}"
        stored = self._session.get_modelmeta().custom_metadata_map.get(SETTINGS_KEY)
        self.settings = (
            NetworkSettings.model_validate_json(stored)
            if stored
            else legacy_settings or NetworkSettings()
        )

    def run_batch(self, batch: Array) -> list[Array]:
        """Return each output for `batch`, whose shape is (count, channel, slice, row, column)."""
        # A file of 0.3.0 has a fixed batch size of 1.
        parts = np.split(batch, len(batch)) if self._input.shape[0] == 1 else [batch]
        results = [
            self._session.run(None, {self._input.name: np.ascontiguousarray(part)})
            for part in parts
        ]
        return [np.concatenate(outputs) for outputs in zip(*results, strict=True)]
