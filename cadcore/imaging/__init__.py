"""Image primitives: grids and volumes, resampling, binary morphology, patches and kernel matching.

Positions are (x, y, z) in patient (LPS) millimetres, and arrays are indexed (slice, row, column).
`geometry.Grid` converts between the two.
"""
