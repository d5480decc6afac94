"""The fully convolutional networks that detect nodule candidates and masses."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from cadcore.training.segmenter.network import build_convolution_block


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = build_convolution_block(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.block(features)  # type: ignore[no-any-return]


class DetectionNetwork(nn.Module):
    """A U-Net with an output stride of two voxels, so that a whole lung takes a second."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        fine, pairs = widths[0], list(pairwise(widths))
        self.stem = nn.Sequential(
            build_convolution_block(1, fine, 4, 2), build_convolution_block(fine, fine)
        )
        self.down = nn.ModuleList(
            nn.Sequential(
                build_convolution_block(fine_width, coarse_width, 2, 2),
                _ResidualBlock(coarse_width),
            )
            for fine_width, coarse_width in pairs
        )
        self.merge = nn.ModuleList(
            nn.Sequential(
                _ResidualBlock(coarse_width), build_convolution_block(coarse_width, fine_width, 1)
            )
            for fine_width, coarse_width in pairs
        )
        self.head = nn.Sequential(
            build_convolution_block(fine, 2 * fine, 1), last := nn.Conv3d(2 * fine, 1, 1)
        )
        assert last.bias is not None
        nn.init.constant_(last.bias, -5.0)

    def forward(self, scan: Tensor) -> Tensor:
        """Return one logit for each block of 2 x 2 x 2 voxels."""
        levels = [self.stem(scan)]
        for down in self.down:
            levels.append(down(levels[-1]))
        features = levels.pop()
        for merge in reversed(self.merge):
            features = levels.pop() + functional.interpolate(merge(features), scale_factor=2.0)
        return self.head(features)  # type: ignore[no-any-return]


def build_candidate_network() -> DetectionNetwork:
    """Build the untrained candidate generator."""
    return DetectionNetwork((16, 40, 64))


def build_mass_network() -> DetectionNetwork:
    """Build the untrained mass detector."""
    return DetectionNetwork((16, 32, 64, 96))
