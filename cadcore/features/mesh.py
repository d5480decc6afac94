"""The marching-cubes surface of a mask, summed from tables of the 256 cube configurations."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import spatial
from skimage import measure

from cadcore.base_model import Array

_MAX_TRIANGLE_COUNT = 12
# The vertices that a cube owns, in half voxels: on the edges from its first corner, and its centre.
_OWNED_VERTICES = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)])
_LINES = 2 * np.array([way for way in itertools.product((-1, 0, 1), repeat=3) if way > (0, 0, 0)])


@cache
def _build_cube_tables() -> tuple[Array, Array, Array, Array]:
    """Return each configuration's squared triangle normals, volume, volume per slice offset and vertices."""
    triangles, owned = (
        np.zeros((256, _MAX_TRIANGLE_COUNT, 3, 3)),
        np.zeros((256, len(_OWNED_VERTICES)), bool),
    )
    for configuration in range(1, 255):
        corners = (configuration >> np.arange(8) & 1).reshape(2, 2, 2)
        vertices, faces, *_ = measure.marching_cubes(corners, 0.5)
        triangles[configuration, : len(faces)] = vertices[faces]
        owned[configuration] = (
            (np.rint(2 * vertices)[:, None] == _OWNED_VERTICES).all(axis=2).any(axis=0)
        )
    a, b, c = np.moveaxis(triangles, 2, 0)
    normals = np.cross(b - a, c - a) / 2
    volumes = (normals[..., 0] * triangles[..., 0].mean(axis=2)).sum(axis=1)
    return normals**2, volumes, normals[..., 0].sum(axis=1), owned


@dataclass(frozen=True)
class Mesh:
    """The vertices, the surface area in mm² and the volume in mm³ of a mask's surface."""

    # Integer coordinates in half voxels, each at least 1.
    half_voxel_vertices: Array
    spacing: Array
    area: float
    volume: float

    @property
    def vertices(self) -> Array:
        """The vertex coordinates in mm, in array order."""
        return np.asarray(self.half_voxel_vertices * (self.spacing / 2))

    def compute_convex_hull(self) -> spatial.ConvexHull:
        """Return the convex hull. Vertices midway between two others are dropped first, to speed up Qhull."""
        side = int(self.half_voxel_vertices.max()) + 5
        strides, occupied = np.array([side**2, side, 1]), np.zeros(side**3, bool)
        flat_indices, offsets = (
            (self.half_voxel_vertices + 2) @ strides,
            (_LINES @ strides)[:, None],
        )
        occupied[flat_indices] = True
        is_midpoint = (occupied[flat_indices + offsets] & occupied[flat_indices - offsets]).any(
            axis=0
        )
        return spatial.ConvexHull(self.half_voxel_vertices[~is_midpoint] * (self.spacing / 2))


def build_mesh(voxels: Array, spacing: Array) -> Mesh:
    """Return the surface of a mask. `voxels` holds its foreground indices, one row for each axis."""
    index = voxels - voxels.min(axis=1, keepdims=True) + 1
    cubes = np.zeros(index.max(axis=1) + 2, np.uint8)
    cubes[tuple(index)] = 1
    cubes = cubes[:, :, :-1] + cubes[:, :, 1:] * 2
    cubes = cubes[:, :-1] + cubes[:, 1:] * 4
    cubes = cubes[:-1] + cubes[1:] * 16
    crossed = np.flatnonzero((cubes > 0) & (cubes < 255))
    configurations, corners = cubes.ravel()[crossed], np.unravel_index(crossed, cubes.shape)

    squares, volumes, slice_volumes, owned = _build_cube_tables()
    counts, face_areas = np.bincount(configurations, minlength=256), spacing.prod() / spacing
    area = counts @ np.sqrt(squares.reshape(-1, 3) @ face_areas**2).reshape(256, -1).sum(axis=1)
    volume = abs(counts @ volumes + corners[0] @ slice_volumes[configurations]) * spacing.prod()
    cube, vertex = np.nonzero(owned[configurations])
    return Mesh(2 * np.transpose(corners)[cube] + _OWNED_VERTICES[vertex], spacing, area, volume)
