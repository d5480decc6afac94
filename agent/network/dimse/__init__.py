"""DICOM message services over pynetdicom: the Storage SCP, and the SCUs."""
