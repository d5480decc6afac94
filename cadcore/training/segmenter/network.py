"""A four-level residual U-Net with a second head that says whether a nodule is there."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from cadcore.segmentation.preprocessing import CHANNEL_COUNT

WIDTHS = (16, 32, 64, 96)


def build_convolution_block(
    input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Build a convolution followed by batch normalization and ReLU."""
    convolution = nn.Conv3d(
        input_channels, output_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm3d(output_channels), nn.ReLU(inplace=True))


class SegmentationNetwork(nn.Module):
    """Predicts a mask, and whether the centre of the view is a nodule."""

    def __init__(self) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(WIDTHS))
        self.stem = build_convolution_block(CHANNEL_COUNT, WIDTHS[0])
        self.down = nn.ModuleList(
            build_convolution_block(fine, coarse, 2, 2) for fine, coarse in pairs
        )
        self.encode = nn.ModuleList(build_convolution_block(coarse, coarse) for _, coarse in pairs)
        self.up = nn.ModuleList(build_convolution_block(coarse, fine, 1) for fine, coarse in pairs)
        self.decode = nn.ModuleList(build_convolution_block(fine, fine) for fine, _ in pairs)
        # Attribute names become ONNX node names, by which shipped weights are loaded.
        self.outline = nn.Conv3d(WIDTHS[0], 1, 1)
        self.presence = nn.Linear(WIDTHS[2] + WIDTHS[3], 1)
        assert self.outline.bias is not None
        nn.init.constant_(self.outline.bias, -3.0)

    def encode_view(self, view: Tensor) -> list[Tensor]:
        """Return the encoder's feature maps, finest first."""
        levels = [self.stem(view)]
        for down, encode in zip(self.down, self.encode, strict=True):
            coarse = down(levels[-1])
            levels.append(coarse + encode(coarse))
        return levels

    def decode_level(self, levels: list[Tensor], level: int) -> Tensor:
        """Merge `levels[level]` with the upsampled next coarser level."""
        context = functional.interpolate(self.up[level](levels[level + 1]), scale_factor=2.0)
        merged = levels[level] + context
        decoded: Tensor = self.decode[level](merged)
        return merged + decoded if level else decoded

    def predict_presence(self, levels: list[Tensor]) -> Tensor:
        """Return one nodule logit for each view, from the two coarsest levels."""
        at_centre = levels[2][:, :, 2:4, 3:5, 3:5].mean((2, 3, 4))
        logit: Tensor = self.presence(torch.cat([at_centre, levels[3].mean((2, 3, 4))], dim=1))
        return logit[:, 0]

    def forward(self, view: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mask logits and the presence logits."""
        levels = self.encode_view(view)
        for level in (2, 1, 0):
            levels[level] = self.decode_level(levels, level)
        return self.outline(levels[0]), self.predict_presence(levels)
