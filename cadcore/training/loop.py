"""The training loop that every network shares. Needs the `training` extra."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from cadcore.base_model import Array
from cadcore.segmentation.inference import SETTINGS_KEY, NetworkSettings
from cadcore.training.onnx_conv2d import convert_to_conv2d

CHECKPOINT_STEPS = 250
ProgressCallback = Callable[[int, float], None]


@dataclass(frozen=True)
class TrainingSchedule:
    """The step count, random seed and peak learning rate of one run."""

    steps: int
    seed: int
    learning_rate: float = 4e-3


def add_step_offset(report_progress: ProgressCallback, offset: int) -> ProgressCallback:
    """Return a callback that adds `offset` to each step, so that consecutive runs count on."""
    return lambda step, loss: report_progress(offset + step, loss)


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Flush denormals, which slow training. The setting is process-wide, so it is reset on exit."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_flush_denormals()
def run_training_loop(
    network: nn.Module,
    compute_loss: Callable[[np.random.Generator], Tensor],
    schedule: TrainingSchedule,
    checkpoint_path: Path,
    report_progress: ProgressCallback,
) -> None:
    """Train `network` with AdamW, resuming from `checkpoint_path` if it exists.

    Each step has its own seeded generator, so a resumed run equals an uninterrupted one.
    """
    network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    steps, completed_steps = schedule.steps, 0
    if checkpoint_path.exists():
        state = torch.load(checkpoint_path, "cpu", weights_only=True)
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        completed_steps = state["step"]
    for step in range(completed_steps + 1, steps + 1):
        optimiser.param_groups[0]["lr"] = schedule.learning_rate * min(
            step / 100, 1.0, 1.4 * (1.005 - step / steps)
        )
        loss = compute_loss(np.random.default_rng([schedule.seed, step]))
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        optimiser.step()
        report_progress(step, loss.item())
        if step % CHECKPOINT_STEPS == 0 or step == steps:
            state = {
                "network": network.state_dict(),
                "optimiser": optimiser.state_dict(),
                "step": step,
            }
            torch.save(state, checkpoint_path.with_suffix(".part"))
            checkpoint_path.with_suffix(".part").replace(checkpoint_path)


def stack_batch(samples: Sequence[Sequence[Array | float]]) -> list[Tensor]:
    """Return one tensor for each field of the samples. The first is the network's input."""
    inputs, *rest = (
        torch.from_numpy(np.array(part, np.float32)) for part in zip(*samples, strict=True)
    )
    return [inputs.contiguous(memory_format=torch.channels_last_3d), *rest]


def export_onnx(
    network: nn.Module,
    shape: Sequence[int],
    names: Sequence[str],
    path: Path,
    settings: NetworkSettings | None = None,
    dynamic_shape: bool = False,
) -> None:
    """Export `network` for batches of inputs of `shape`, or of any spatial size with `dynamic_shape`.

    `names` holds the input's name and then the outputs'.
    """
    axes = (0, 2, 3, 4) if dynamic_shape else (0,)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            network.eval(),
            (torch.zeros(1, *shape),),
            path,
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={name: {axis: f"{name}{axis}" for axis in axes} for name in names},
            dynamo=False,
        )
    path.write_bytes(convert_to_conv2d(path.read_bytes()))
    write_network_settings(path, settings or NetworkSettings())


def write_network_settings(path: Path, settings: NetworkSettings) -> None:
    """Store `settings` in the metadata of the ONNX file at `path`."""
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {SETTINGS_KEY: settings.model_dump_json()})
    onnx.save(model, path)
