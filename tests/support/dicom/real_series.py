"""The real pair of scans in the shared data, LIDC-IDRI-0132."""

from tests.support.dicom.files import load_datasets

# Positions in mm. A_1 is B_1, A_2 is B_4, A_3 is B_6, and B_2 is new (model-labelled).
A_1 = (92.13, -118.58, 382.5)
A_2 = (-57.72, -93.33, 364.5)
A_3 = (-62.56, -99.78, 307.5)
B_1 = (83.68, -101.48, -102.5)
B_2 = (-84.21, -97.65, -138.5)
B_4 = (-68.35, -76.87, -117.5)
B_6 = (-74.37, -86.71, -174.5)


def load_series_with_date(directory, day):
    images = load_datasets(directory)
    for image in images:
        image.StudyDate = image.SeriesDate = image.AcquisitionDate = day
    return images


def load_real_pair(data):
    """Return the prior's images and the current ones, six months apart."""
    return (
        load_series_with_date(data / "series" / "LIDC-IDRI-0132-a", "20200101"),
        load_series_with_date(data / "series" / "LIDC-IDRI-0132-b", "20200701"),
    )
