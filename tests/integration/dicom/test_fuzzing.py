"""Corrupted objects give a result or an `InputError`. With `--long`, this runs for an hour."""

import copy
import io
import itertools
import random
import time
import tracemalloc
from collections import Counter

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement

from agent.db.json_schemas import HEADER_SCHEMA
from agent.demo.synthetic_dicom import build_annotation_sr, build_ct_series
from agent.dicom.acquisition import get_acquisition
from agent.dicom.annotations import read_study_annotations
from agent.dicom.dates import resolve_scan_date
from agent.dicom.directory_reader import read_headers
from agent.dicom.header import read_header
from agent.dicom.results import codes, content
from agent.dicom.series_selection import partition_study_objects, rank_stacks
from agent.reporting.text.reason_messages import format_reason
from cadcore.errors import InputError
from cadcore.imaging.geometry import Grid, Volume
from tests.support.dicom import third_party_annotations as annotations
from tests.support.dicom.files import encode_file, read_volume, save_datasets
from tests.support.environment import TODAY
from tests.support.factories import make_multi_frame

pytestmark = pytest.mark.filterwarnings("ignore")

GRID = Grid.from_centre((0, 0, 0), (2.0, 1.0, 1.0), (12, 24, 24))
BALL = np.linalg.norm(GRID.compute_positions(), axis=-1) <= 6
MAX_SECONDS = 20
MAX_BYTES = 1 << 30
SEED_COUNT = 240
LONG_RUN_SECONDS = 3600
TEXT_VALUES = b"""0 -1 1 2 1e308 -1e308 1e-320 nan inf 99999999 0,5 1,2,3 \\ 0\\0 0\\0\\0 1\\0\\0\\1\\0\\0
    1e9\\1e9\\1e9 1e-9\\1e-9 00000000 99991231 00010101 235960 +9999 20240230 ^^=^ * \xff\xfe \x1b$B
    ISO_IR LABELMAP FRACTIONAL DISPLAY CIRCLE MULTIPOINT SCOORD3D POINT AUTOMATIC""".split()
BINARY_VALUES = [
    np.array(values, kind).tobytes()
    for kind, values in [
        *(("<u2", [number]) for number in (0, 1, 3, 8, 32, 2000, 65535)),
        *(("<f4", [number] * count) for number in (np.nan, 3e38, -5) for count in (1, 2, 3, 8)),
        ("<u4", [1, 0, 4_000_000_000]),
    ]
]


def make_seed_objects(images):
    image, contours = images[6], list(annotations.make_contours(images, (0, 0, 0), 12))
    compressed_seg = annotations.make_segmentation(images, BALL * 0.8, "FRACTIONAL")
    compressed_seg.compress(uid.RLELossless)
    compressed = copy.deepcopy(image)
    compressed.compress(uid.JPEGLSLossless, generate_instance_uid=False)
    dated = copy.deepcopy(image)
    dated.update({"AcquisitionDateTime": "20240101090000+0100", "TimezoneOffsetFromUTC": "-0500"})
    dated.update({"PatientAge": "061Y", "CTDIvol": 1.5, "ContrastBolusAgent": "None"})
    del dated.AcquisitionDate
    axis = content.make_num_item(codes.LONG_AXIS, 7.2, codes.MM)
    area = content.make_dataset(
        DisplayedAreaTopLeftHandCorner=[1, 1], DisplayedAreaBottomRightHandCorner=[24, 24]
    )
    shapes = [
        annotations.make_graphic("CIRCLE", [9.0, 9, 12, 9]),
        annotations.make_graphic("POINT", [0.5, 0.5], "DISPLAY"),
    ]
    return [
        *(image, dated, compressed, make_multi_frame(images), compressed_seg),
        *(
            annotations.make_segmentation(images, BALL.view("u1"), kind)
            for kind in ("BINARY", "LABELMAP")
        ),
        annotations.make_structure_set(images, {"GTV": contours, "Nodule": [(image, [(0, 0, 1)])]}),
        annotations.make_viewer_sr(
            image, "POLYLINE", [6.0, 6, 14, 14], label="Nodule", extra_items=[axis]
        ),
        build_annotation_sr(images, [(0, 0, 0)]),
        annotations.make_gsps(
            image, shapes, DisplayedAreaSelectionSequence=[area], ImageRotation=90
        ),
        annotations.make_rejection_note(images[0]),
    ]


def walk_datasets(dataset):
    yield dataset
    for element in dataset:
        if element.VR == "SQ":
            for item in element.value[:3]:
                yield from walk_datasets(item)


def corrupt_elements(original, generator):
    dataset = pydicom.dcmread(io.BytesIO(original))
    elements = [(parent, element) for parent in walk_datasets(dataset) for element in parent]
    for parent, element in generator.sample(elements, generator.choice([1, 1, 2, 4])):
        action = generator.random()
        if action < 0.2:
            del parent[element.tag]
        elif element.VR == "SQ" and action < 0.8:
            element.value = [*element.value][: generator.randrange(3)] * generator.choice(
                [1, 2, 30]
            )
        else:
            vr = (
                element.VR
                if action < 0.8
                else generator.choice(["UN", "DS", "US", "FL", "LO", "OB"])
            )
            raw = generator.choice(
                [b"", *BINARY_VALUES] if vr in "US UL FL FD SL" else [b"", *TEXT_VALUES]
            )
            raw += b" " * (len(raw) % 2)
            parent._dict[element.tag] = RawDataElement(
                element.tag, vr, len(raw), raw, 0, False, True
            )
    pydicom.dcmwrite(file := io.BytesIO(), dataset)
    return file.getvalue()


def corrupt_bytes(original, generator):
    corrupted = bytearray(original)
    for _ in range(generator.choice([1, 1, 3, 10])):
        start, source_offset = (generator.randrange(128, len(original)) for _ in "12")
        spliced = original[source_offset : source_offset + generator.randrange(64)]
        replacement = generator.choice([generator.randbytes(1), b"\xff" * 4, bytes(4), spliced])
        corrupted[start : start + (len(replacement) if generator.random() < 0.8 else 8)] = (
            replacement
        )
    return bytes(
        corrupted[: generator.randrange(len(corrupted))] if generator.random() < 0.1 else corrupted
    )


def process_object(path, series_headers):
    """Run the node's steps up to lung segmentation, and return the outcome's name."""
    try:
        header = HEADER_SCHEMA.load(HEADER_SCHEMA.dump(read_header(path)))
    except InputError as error:
        assert str(error)
        return "refused"
    contents = partition_study_objects(
        [*(other for other in series_headers if other.sop_uid != header.sop_uid), header]
    )
    for annotation in read_study_annotations(contents.matching):
        assert (
            annotation.lobe
            or annotation.key_image
            or format_reason(annotation.problem)
            or np.isfinite(annotation.seed.position).all()
        )
    resolve_scan_date([header] if header.kind == "ct" else contents.images, TODAY)
    if header.kind != "ct":
        return header.kind
    for stack in rank_stacks(contents)[0]:
        get_acquisition(stack)
        try:
            assert read_volume(stack).voxels.shape == stack.grid.shape
        except InputError:
            return "undecodable"
    return header.kind


def generate_seeds(is_long_run):
    if not is_long_run:
        return range(SEED_COUNT)
    deadline = time.monotonic() + LONG_RUN_SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count())


def test_parser_reads_or_rejects_corrupted_object_in_bounded_time_and_memory(tmp_path, request):
    images = build_ct_series(Volume(np.where(BALL, 30, -850).astype(np.int16), GRID), TODAY)
    series_headers = read_headers([save_datasets(images, tmp_path / "ct")])
    originals, path = [*map(encode_file, make_seed_objects(images))], tmp_path / "corrupted.dcm"
    outcome_counts, seeds_by_failure = Counter(), {}
    for seed in generate_seeds(request.config.getoption("--long")):
        generator, original = random.Random(seed), originals[seed % len(originals)]
        try:
            corrupt_object = corrupt_elements if generator.random() < 0.7 else corrupt_bytes
            path.write_bytes(corrupt_object(original, generator))
        except Exception:  # pydicom will not write everything that can be received.
            continue
        tracemalloc.start()
        start_time = time.process_time()
        try:
            outcome_counts[process_object(path, series_headers)] += 1
            assert time.process_time() - start_time < MAX_SECONDS, "CPU time exceeds MAX_SECONDS"
            assert tracemalloc.get_traced_memory()[1] < MAX_BYTES, "peak memory exceeds MAX_BYTES"
        except Exception as error:
            frame = str(pytest.ExceptionInfo.from_exception(error).traceback[-1])
            if frame not in seeds_by_failure:
                seeds_by_failure[frame] = seed
                print(seed, repr(error), frame, flush=True)
        finally:
            tracemalloc.stop()
    print(f"{outcome_counts.total():,} objects:", dict(outcome_counts))
    assert seeds_by_failure == {}
    assert {"ct", "mark", "refused"} <= set(outcome_counts)
