"""Input size limits, set well above anything that a scanner or a reader produces."""

MAX_OBJECT_BYTES = 2 * 1024**3
# The part that must fit in memory: everything before Pixel Data, or a whole deflated object.
MAX_HEADER_BYTES = 128 * 1024**2
MAX_SLICE_PIXELS = 2048 * 2048
MAX_SERIES_SLICES = 5000
MAX_SERIES_VOXELS = 1_500_000_000
MAX_STUDY_INSTANCES = 30_000
MAX_RETRIEVED_SERIES = 6
MAX_LISTED_PRIORS = 100
MAX_SR_DEPTH = 32
MAX_STUDY_SEEDS = 200
# A cache size, not an input limit: above it, the decoded slices of the oldest studies are evicted.
MAX_DECODED_BYTES = 2 * 1024**3
MAX_HL7_BYTES = 16 * 1024**2
MAX_UPLOAD_BYTES = 4 * 1024**3
MAX_UNPACKED_BYTES = 8 * 1024**3
MAX_MEDIA_FILES = 30_000
MAX_LETTERS = 500
MAX_TABLE_BYTES = 100 * 1024**2
MAX_TABLE_ROWS = 500_000
MAX_TABLE_CELLS = 30_000_000
