"""Irregular but common CT series give the findings of a regular one."""

import copy
import random

import pytest
from pydicom import uid

from agent.demo.phantom import Lesion
from agent.demo.synthetic_dicom import build_empty_instance
from agent.reporting.json_schema import to_public_findings
from cadcore.imaging.geometry import Volume
from tests.support.dicom.files import load_datasets, set_raw_decimal_string
from tests.support.dicom.series_variants import (
    LOCALIZER_TYPE,
    copy_with_new_uids,
    get_lesion_slice_index,
    make_other_patient_scout,
    make_planar_annotation,
    make_series_in_study,
)
from tests.support.environment import TODAY
from tests.support.factories import (
    TWO_LESIONS,
    UPPER,
    convert_to_ct_series,
    make_annotation_sr,
    make_ct_series,
    make_phantom,
    make_volume,
)
from tests.support.screening.pipeline_steps import analyze_datasets
from tests.support.simulation.runtime import seed_identifiers


@pytest.fixture(autouse=True)
def _seeded_uids():
    with seed_identifiers(0):
        yield


def split_into_overlapping_ranges(images):
    index = get_lesion_slice_index()
    for image in images[index:]:
        image.AcquisitionNumber, image.AcquisitionTime = 2, "090030"
    overlap = images[index : index + 2]
    return [*images, *copy_with_new_uids(overlap, AcquisitionNumber=1, AcquisitionTime="090000")]


def duplicate_slices(images):
    return [*images, *copy_with_new_uids([*images[3:5], images[get_lesion_slice_index()]])]


def add_earlier_acquisition(images):
    """The annotated acquisition is the second, and its slices interleave with those of the first."""
    earlier_images = make_series_in_study(
        images, make_phantom(inflation=0.8), SeriesInstanceUID=images[0].SeriesInstanceUID
    )
    for image, earlier_image in zip(images, earlier_images, strict=True):
        image.AcquisitionNumber, image.AcquisitionTime = 2, "090200"
        earlier_image.ImagePositionPatient[2] += 1.25
    return [*earlier_images, *images]


def randomize_acquisition_times(images):
    offsets = random.Random(0).sample(range(3600), len(images))
    for image, seconds in zip(images, offsets, strict=True):
        image.AcquisitionTime = f"09{seconds // 60:02}{seconds % 60:02}"
    return images


def add_monoenergetic_series(images):
    attributes = {"SliceThickness": 2, "ImageType": ["DERIVED", "PRIMARY", "AXIAL", "VMI"]}
    return [*make_series_in_study(images, make_phantom([Lesion(UPPER, 14)]), **attributes), *images]


def add_wider_spacing_below_lungs(images):
    extra_images = copy_with_new_uids(images[:1]) + copy_with_new_uids(images[:1])
    for index, image in enumerate(extra_images, 1):
        image.ImagePositionPatient[2] -= 5 * index
    return [*extra_images, *images]


def add_scout_and_reformats(images):
    return [
        *copy_with_new_uids(images[:1], ImageType=LOCALIZER_TYPE),
        *copy_with_new_uids(images[5:8], ImageOrientationPatient=[1, 0, 0, 0, 0, -1]),
        *copy_with_new_uids(images[:1], ImagePositionPatient=None),
        *images,
    ]


def use_decimal_commas(images):
    return [set_raw_decimal_string(image, "PixelSpacing", b"1,0\\1,0") for image in images]


def add_other_patient_scout(images):
    return [make_other_patient_scout(images), *images]


@pytest.fixture(scope="module")
def regular_measurement(tmp_path_factory):
    images = make_ct_series()
    output_directory = tmp_path_factory.mktemp("regular")
    (nodule,) = analyze_datasets(output_directory, *images, make_planar_annotation(images)).nodules
    return nodule.measurement


@pytest.mark.parametrize(
    "transform",
    [
        split_into_overlapping_ranges,
        duplicate_slices,
        add_earlier_acquisition,
        randomize_acquisition_times,
        add_monoenergetic_series,
        add_wider_spacing_below_lungs,
        add_scout_and_reformats,
        use_decimal_commas,
        add_other_patient_scout,
    ],
)
def test_irregular_series_gives_regular_findings(tmp_path, regular_measurement, transform):
    images = make_ct_series()
    annotation = make_planar_annotation(images)
    findings = analyze_datasets(tmp_path, *transform(images), annotation)
    assert [nodule.measurement for nodule in findings.nodules] == [regular_measurement]
    assert (findings.lung_rads, findings.lungs_covered, findings.unanalysed) == ("4A", True, ())
    assert {result.PatientID for result in load_datasets(tmp_path)} == {"PHANTOM-1"}


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 144", "Синтетическая^Екатерина^Владимировна"),
        (["", "ISO 2022 IR 87"], "Mokei^Hanako=模型^花子=もけい^はなこ"),
        ("GB18030", "Mo^Xing=模^型"),
    ],
    ids=["cyrillic", "japanese", "chinese"],
)
def test_results_preserve_non_latin_patient_name(tmp_path, character_set, name):
    images = make_ct_series(SpecificCharacterSet=character_set, PatientName=name)
    analyze_datasets(tmp_path, *images, make_annotation_sr(images), outputs=("sr", "seg", "gsps"))
    assert [str(result.PatientName) for result in load_datasets(tmp_path)] == [name] * 3


def randomize_labels(datasets, generator):
    names = ["", "Lung screening protocol", "ABDOMEN", "Dose report", "Neck", "Cor", "Ünnamed"]
    for series_uid in dict.fromkeys(dataset.SeriesInstanceUID for dataset in datasets):
        labels = {
            "SeriesDescription": generator.choice(names),
            "BodyPartExamined": generator.choice(["", "NECK"]),
        }
        for dataset in datasets:
            if dataset.SeriesInstanceUID == series_uid:
                dataset.update({**labels, "InstanceNumber": generator.randrange(500)})
    return datasets


def randomize_transfer_syntaxes(datasets, generator):
    syntaxes = [uid.JPEGLSLossless, uid.RLELossless, uid.ImplicitVRLittleEndian]
    for image in generator.sample([dataset for dataset in datasets if "PixelData" in dataset], 30):
        syntax = generator.choice(syntaxes)
        if syntax.is_compressed:
            image.compress(syntax, generate_instance_uid=False)
        image.file_meta.TransferSyntaxUID = syntax
    return datasets


def add_random_duplicates(datasets, generator):
    copies = copy_with_new_uids(generator.sample(datasets, 12))
    return [*datasets, *copies, *generator.sample(datasets, 5)]


def add_unrelated_series(datasets, generator):
    images = [
        dataset
        for dataset in datasets
        if dataset.Modality == "CT" and dataset.StudyDate == f"{TODAY:%Y%m%d}"
    ]
    volume = make_volume(make_phantom())
    lungless_volume = Volume(volume.voxels.clip(0), volume.grid)
    unrelated_series = [
        convert_to_ct_series(lungless_volume, TODAY, StudyInstanceUID=images[0].StudyInstanceUID),
        [build_empty_instance(images[0], uid.BasicTextSRStorage, "SR")],
        [make_other_patient_scout(images)],
        make_series_in_study(images, ImageOrientationPatient=[0, 1, 0, 0, 0, -1])[:20],
    ]
    selected_series = generator.sample(unrelated_series, 3)
    return [*datasets, *(dataset for series in selected_series for dataset in series)]


def compute_clinical_content(output_directory, datasets):
    findings = to_public_findings(analyze_datasets(output_directory, *datasets))
    content = findings.model_dump(exclude={"notes", "report"})
    blank_labels = dict.fromkeys(("tracking_uid", "series_number", "image_number"))
    return {**content, "nodules": [nodule | blank_labels for nodule in content["nodules"]]}


@pytest.fixture(scope="module")
def regular_follow_up(tmp_path_factory):
    """The datasets of an annotated study and its prior, and their clinical content."""
    phantom = make_phantom(TWO_LESIONS)
    with seed_identifiers("regular follow-up"):
        images = make_ct_series(phantom)
        datasets = [*make_ct_series(days_ago=365), *images, make_annotation_sr(images, phantom)]
    content = compute_clinical_content(tmp_path_factory.mktemp("follow-up"), datasets)
    assert [nodule["change"] for nodule in content["nodules"]] == ["stable", "new"]
    return datasets, content


@pytest.mark.parametrize("seed", range(4))
def test_findings_are_invariant_to_labels_encoding_and_order(tmp_path, regular_follow_up, seed):
    datasets, expected_content = copy.deepcopy(regular_follow_up)
    generator = random.Random(seed)
    transforms = [
        randomize_labels,
        randomize_transfer_syntaxes,
        add_random_duplicates,
        add_unrelated_series,
    ]
    for transform in generator.sample(transforms, 4):
        datasets = transform(datasets, generator)
    generator.shuffle(datasets)
    assert compute_clinical_content(tmp_path, datasets) == expected_content
