"""A network, initialized from the segmenter, that classifies the centre of a view."""

from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from cadcore.training.segmenter.network import SegmentationNetwork


class ClassifierNetwork(nn.Module):
    """The segmenter's encoder and presence head, without its costly decoder."""

    def __init__(self, segmenter_path: Path) -> None:
        super().__init__()
        # The attribute name is a key prefix in stored checkpoints.
        self.outliner = _load_from_onnx(segmenter_path)

    def freeze_fine_layers(self) -> None:
        """Freeze the high-resolution layers, which take over half of the training time."""
        for layer in (self.outliner.stem, self.outliner.down[0], self.outliner.encode[0]):
            layer.requires_grad_(False)

    def forward(self, view: Tensor) -> Tensor:
        """Return one nodule logit for each view."""
        levels = self.outliner.encode_view(view)
        levels[2] = self.outliner.decode_level(levels, 2)
        return self.outliner.predict_presence(levels)


def _load_from_onnx(path: Path) -> SegmentationNetwork:
    """Load a segmenter's weights. Batch normalization stays folded into the convolutions."""
    graph, network = onnx.load(path).graph, SegmentationNetwork()
    arrays = {entry.name: onnx.numpy_helper.to_array(entry).copy() for entry in graph.initializer}
    arrays |= {
        node.output[0]: onnx.numpy_helper.to_array(node.attribute[0].t).copy()
        for node in graph.node
        if node.op_type == "Constant"
    }
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm"):
            # A node is named for its module, as in `/down.0/down.0.0/Conv`.
            name = node.name.split("/")[-2]
            layer: Any = network.get_submodule(name)
            weight, bias = (torch.from_numpy(arrays[input_name]) for input_name in node.input[1:])
            if weight.ndim == 4:
                # A planar graph has the kernel's layers among the input channels.
                weight = (
                    torch.unflatten(weight, 1, (layer.kernel_size[0], -1))
                    .swapaxes(1, 2)
                    .contiguous()
                )
            layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
            if "." in name:
                network.set_submodule(f"{name[:-1]}1", nn.Identity())
    return network
