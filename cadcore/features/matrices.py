"""IBSI's texture matrices (GLCM, GLRLM, GLSZM, NGTDM) in 3-D: 26 neighbours, 13 directions merged.

Indices are unsigned, so that numba omits the check for a negative index on each read.
"""

import itertools

import numpy as np

from cadcore.base_model import Array
from cadcore.jit import jit_compile

_FORWARD = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])
_DIRECTION_COUNT = len(_FORWARD)
# Every set of directions, as a bit mask.
_SETS = np.arange(1 << _DIRECTION_COUNT)
# Packs a voxel count above the grey level, so that one box filter sums both.
_ONE_VOXEL = 1 << 16


def _build_group_representatives() -> Array:
    """Return, for each set of directions, one member of each connected group of neighbours."""
    adjacency = (np.abs(_FORWARD[:, None] - _FORWARD).max(axis=2) <= 1) @ (
        1 << _SETS[:_DIRECTION_COUNT]
    )
    adjacent = np.zeros_like(_SETS)
    for direction, neighbour_bits in enumerate(adjacency):
        adjacent |= (_SETS >> direction & 1) * neighbour_bits
    representatives, remaining = np.zeros_like(_SETS), _SETS
    while remaining.any():
        group = remaining & -remaining
        representatives |= group
        for _ in range(_DIRECTION_COUNT):
            group = adjacent[group] & remaining
        remaining = remaining & ~group
    return representatives.astype(np.uint16)


_GROUP_REPRESENTATIVES = _build_group_representatives()
_LOWEST_BIT = np.bitwise_count((_SETS & -_SETS) - 1)


class TextureRegion:
    """The grey levels of a region, flattened and zero-padded so that no step needs a bounds check."""

    def __init__(self, levels: Array, mask: Array) -> None:
        padded = _crop_and_pad(np.ascontiguousarray(levels), np.ascontiguousarray(mask))
        self.levels = padded.ravel()
        self.inside = np.flatnonzero(self.levels > 0).view(np.uint64)
        self.plane, self.row, _ = padded.strides
        self.steps = (_FORWARD @ (self.plane, self.row, 1)).view(np.uint64)
        self.size = int(self.levels.max()) + 1
        self.max_run_length = max(padded.shape)

    def compute_glcm(self) -> Array:
        """Return the symmetric grey-level co-occurrence matrix, whose first row is level 1."""
        pairs = _count_pairs(self.levels, self.inside, self.steps, self.size)[1:, 1:]
        return np.asarray(pairs + pairs.T)

    def compute_glrlm(self) -> Array:
        """Return the run-length matrix: run counts by grey level and length."""
        return _count_runs(self.levels, self.inside, self.steps, self.size, self.max_run_length)

    def compute_glszm(self) -> tuple[Array, Array]:
        """Return the size-zone matrix (zone counts by grey level and size), and each column's size."""
        return _count_zones(self.levels, self.inside, self.steps, self.size)

    def compute_ngtdm(self) -> tuple[Array, Array]:
        """Return each grey level's voxel count, and its summed difference from the neighbourhood mean."""
        return _compute_differences(self.levels, self.inside, self.plane, self.row, self.size)


@jit_compile
def _crop_and_pad(levels: Array, mask: Array) -> Array:
    top, bottom, front, back = mask.shape[0], 0, mask.shape[1], 0
    for z in range(mask.shape[0]):
        for y in range(mask.shape[1]):
            has_foreground = False
            for x in range(mask.shape[2]):
                has_foreground |= mask[z, y, x]
            if has_foreground:
                top, bottom, front, back = min(top, z), z + 1, min(front, y), max(back, y + 1)
    depth, height = max(bottom - top, 0), max(back - front, 0)
    padded = np.zeros((depth + 2, height + 2, mask.shape[2] + 2), np.uint8)
    for z in range(depth):
        for y in range(height):
            line, mask_line, out = (
                levels[top + z, front + y],
                mask[top + z, front + y],
                padded[z + 1, y + 1, 1:],
            )
            for x in range(line.size):
                out[x] = line[x] * mask_line[x]
    return padded


@jit_compile
def _count_pairs(levels: Array, inside: Array, steps: Array, size: int) -> Array:
    counts = np.zeros((size, size), np.int64)
    for voxel in inside:
        level = levels[voxel]
        for direction in range(_DIRECTION_COUNT):
            counts[level, levels[voxel + steps[direction]]] += 1
    return counts


@jit_compile
def _count_runs(levels: Array, inside: Array, steps: Array, size: int, max_length: int) -> Array:
    # Four bits each: the number of directions in which a voxel's run continues for 2, 3, 4 and 5 voxels.
    padded, short_counts = (
        np.zeros(levels.size + 4 * int(steps[-1]), np.uint8),
        np.zeros(levels.size, np.uint16),
    )
    for index in range(levels.size):
        padded[index] = levels[index]
    for step in steps:
        offset = np.int64(step)
        a, b, c, d = (
            padded[offset:],
            padded[2 * offset :],
            padded[3 * offset :],
            padded[4 * offset :],
        )
        for index in range(levels.size):
            level = padded[index]
            fifth = np.uint16(0x1111) if d[index] == level else np.uint16(0x0111)
            fourth = fifth if c[index] == level else np.uint16(0x0011)
            third = fourth if b[index] == level else np.uint16(0x0001)
            short_counts[index] += third if a[index] == level else np.uint16(0)

    continuing = np.zeros((size, max_length + 6), np.int64)
    for voxel in inside:
        level, counts = levels[voxel], np.int64(short_counts[voxel])
        continuing[level, 1] += _DIRECTION_COUNT
        for length in range(2, 6):
            continuing[level, length] += counts >> 4 * (length - 2) & 15
        for direction in range(_DIRECTION_COUNT if counts >> 12 else 0):
            step = steps[direction]
            end, same = voxel + step, True
            for _ in range(4):
                same, end = same & (padded[end] == level), end + step
            length = 6
            while same and padded[end] == level:
                continuing[level, length] += 1
                length, end = length + 1, end + step

    runs = np.zeros((size, max_length + 1), np.int64)
    for level in range(size):
        for length in range(1, max_length + 1):
            count, next_count, second_next_count = continuing[level, length : length + 3]
            runs[level, length] = count - 2 * next_count + second_next_count
    return runs


@jit_compile
def _count_zones(levels: Array, inside: Array, steps: Array, size: int) -> tuple[Array, Array]:
    equal_bits = np.zeros(levels.size, np.uint16)
    for direction in range(_DIRECTION_COUNT):
        ahead, bits, bit = (
            levels[steps[direction] :],
            equal_bits[steps[direction] :],
            np.uint16(1 << direction),
        )
        for index in range(ahead.size):
            bits[index] |= bit if ahead[index] == levels[index] else np.uint16(0)

    # Union-find. Adjacent neighbours of equal level are already in one zone.
    label, parent = np.empty(levels.size, np.uint32), np.empty(inside.size, np.uint32)
    zone_levels, member_counts = np.empty(inside.size, np.uint8), np.zeros(inside.size, np.int64)
    label_count = 0
    for voxel in inside:
        neighbour_bits, own_root = (
            np.int64(_GROUP_REPRESENTATIVES[equal_bits[voxel]]),
            np.uint32(label_count),
        )
        parent[own_root], zone_levels[own_root] = own_root, levels[voxel]
        label_count += neighbour_bits == 0
        while neighbour_bits:
            root = label[voxel - steps[_LOWEST_BIT[neighbour_bits]]]
            while parent[root] != root:
                parent[root] = parent[parent[root]]
                root = parent[root]
            parent[max(own_root, root)] = min(own_root, root)
            own_root, neighbour_bits = min(own_root, root), neighbour_bits & (neighbour_bits - 1)
        label[voxel] = own_root
        member_counts[own_root] += 1

    column = np.zeros(inside.size + 1, np.int64)
    for zone in range(label_count - 1, -1, -1):
        if parent[zone] == zone:
            column[member_counts[zone]] = 1
        else:
            member_counts[parent[zone]] += member_counts[zone]
    sizes = np.nonzero(column)[0]
    for index in range(sizes.size):
        column[sizes[index]] = index
    zones = np.zeros((size, sizes.size), np.int64)
    for zone in range(label_count):
        if parent[zone] == zone:
            zones[zone_levels[zone], column[member_counts[zone]]] += 1
    return zones, sizes


@jit_compile
def _compute_differences(
    levels: Array, inside: Array, plane: int, row: int, size: int
) -> tuple[Array, Array]:
    box = np.empty(levels.size, np.uint32)
    for index in range(levels.size):
        box[index] = levels[index] + _ONE_VOXEL * (levels[index] > 0)
    # Each sum is stored at the first corner of its box.
    for step in (1, row):
        middle, far = box[step:], box[2 * step :]
        summed = np.empty(far.size, np.uint32)
        for index in range(far.size):
            summed[index] = box[index] + middle[index] + far[index]
        box = summed

    counts, sums = np.zeros(size), np.zeros(size)
    corner, slice_step = np.uint64(plane + row + 1), np.uint64(plane)
    for voxel in inside:
        box_index, level = voxel - corner, np.int64(levels[voxel])
        packed_sum = (
            np.int64(
                box[box_index]
                + box[box_index + slice_step]
                + box[box_index + slice_step + slice_step]
            )
            - level
            - _ONE_VOXEL
        )
        if packed_sum:
            counts[level] += 1
            sums[level] += abs(level - (packed_sum & _ONE_VOXEL - 1) / (packed_sum >> 16))
    return counts, sums
