"""The coded concepts of the results. They are literals, since pydicom's dictionary is slow to load."""

from pydicom.sr.coding import Code

PRIVATE_SCHEME = "99PERINODE"


def make_dcm_code(value: int, meaning: str) -> Code:
    """Return a code of DICOM's own scheme."""
    return Code(str(value), "DCM", meaning)


def make_sct_code(value: int, meaning: str) -> Code:
    """Return a SNOMED CT code."""
    return Code(str(value), "SCT", meaning)


def make_private_code(value: str, meaning: str) -> Code:
    """Return a code of the scheme 99PERINODE."""
    return Code(value, PRIVATE_SCHEME, meaning)


def _make_unit_code(value: str, meaning: str) -> Code:
    return Code(value, "UCUM", meaning)


MM = _make_unit_code("mm", "millimeter")
MM3 = _make_unit_code("mm3", "cubic millimeter")
MG = _make_unit_code("mg", "milligram")
HU = _make_unit_code("[hnsf'U]", "Hounsfield unit")
PERCENT = _make_unit_code("%", "percent")
DAYS = _make_unit_code("d", "day")
NO_UNITS = _make_unit_code("1", "no units")
MGY = _make_unit_code("mGy", "milligray")
KV = _make_unit_code("kV", "kilovolt")

STUDY = make_dcm_code(113014, "DICOM Study")
NODULE = make_sct_code(27925004, "Nodule")
OPACITY = make_dcm_code(112033, "Abnormal opacity")
ABNORMAL_STRUCTURE = make_sct_code(49755003, "Morphologically abnormal structure")
TRACKING_UID = make_dcm_code(112040, "Tracking Unique Identifier")
FINDING_SITE = make_sct_code(363698007, "Finding Site")
LATERALITY = make_sct_code(272741003, "Laterality")
LUNG = make_sct_code(39607008, "Lung")
LOBES = {
    "upper": make_sct_code(45653009, "Upper lobe of lung"),
    "middle": make_sct_code(72481006, "Middle lobe of right lung"),
    "lower": make_sct_code(90572001, "Lower lobe of lung"),
}
SIDES = {"right": make_sct_code(24028007, "Right"), "left": make_sct_code(7771000, "Left")}
CT_PROCEDURE = Code("25045-6", "LN", "CT unspecified body region")
ARTIFICIAL_INTELLIGENCE = make_dcm_code(123110, "Artificial Intelligence")

VOLUME = make_sct_code(118565006, "Volume")
DIAMETER = make_sct_code(81827009, "Diameter")
LONG_AXIS = make_sct_code(103339001, "Long axis")
SHORT_AXIS = make_sct_code(103340004, "Short axis")
MASS = make_sct_code(118538004, "Mass")
ATTENUATION = make_dcm_code(112181, "Mean Attenuation Coefficient")
PROBABILITY = make_dcm_code(111047, "Probability of cancer")
CTDI_VOL = make_dcm_code(113830, "Mean CTDIvol")
KVP = make_dcm_code(113733, "KVP")
SLICE_THICKNESS = make_dcm_code(112225, "Slice Thickness")
FOLLOW_UP = make_dcm_code(111053, "Recommended Follow-up")
SOURCE_IMAGE = make_dcm_code(121324, "Source Image")
COMMENT = make_dcm_code(121106, "Comment")
SUMMARY = make_dcm_code(121111, "Summary")
TIME_POINT = Code("C2348792", "UMLS", "Time Point")
EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")

TYPES = {
    "solid": Code("RID50151", "RADLEX", "solid pulmonary nodule"),
    "part_solid": Code("RID50152", "RADLEX", "part-solid pulmonary nodule"),
    "non_solid": Code("RID50153", "RADLEX", "non-solid pulmonary nodule"),
}
LUNG_RADS = Code("RID50134", "RADLEX", "Lung-RADS assessment")
CATEGORIES = {
    category: Code(f"RID{number}", "RADLEX", f"Lung-RADS {category}")
    for number, category in enumerate(("0", "1", "2", "3", "4A", "4B", "4X"), 50135)
} | {"S": Code("RID50710", "RADLEX", "Lung-RADS S")}

TYPE = make_private_code("TYPE", "Nodule type")
REMARKS = make_private_code("REMARKS", "Remarks")
GUIDELINE = make_private_code("GUIDELINE", "Guideline")
TRIAGE = make_private_code("TRIAGE", "Triage class")
CHANGE = make_private_code("CHANGE", "Change since prior")
SOURCE = make_private_code("SOURCE", "Marked by")
EXAM_PROBABILITY = make_private_code("EXAMPROB", "Probability of cancer for the examination")
FIVE_YEARS = make_private_code("FIVEYEARS", "Probability of cancer within five years")
BROCK = make_private_code("BROCK", "Brock model")
SOLID_CORE = make_private_code("CORE", "Solid core")
OUTLINE_CONFIDENCE = make_private_code("CONFIDENCE", "Outline confidence")
VOLUME_CHANGE = make_private_code("DVOLUME", "Change in volume")
DIAMETER_CHANGE = make_private_code("DDIAMETER", "Change in mean diameter")
DOUBLING_TIME = make_private_code("VDT", "Doubling time")
EARLIER = make_private_code("EARLIER", "Earlier examination")
EARLIER_VOLUME = make_private_code("PVOLUME", "Earlier volume")
EARLIER_DIAMETER = make_private_code("PDIAMETER", "Earlier mean diameter")
PRESENCE = make_private_code("PRESENCE", "Presence")
PRIOR_STUDY = make_private_code("PRIOR", "Prior study")
PLEURA_DISTANCE = make_private_code("DPLEURA", "Distance to the pleura")
FISSURE_DISTANCE = make_private_code("DFISSURE", "Distance to a fissure")
WALL = make_private_code("WALL", "Wall thickness")
MURAL_NODULE = make_private_code("MURAL", "Mural nodule")
CALCIFICATION = make_private_code("CALCIUM", "Pattern of calcification")
LUNG_DENSITY = make_private_code("DENSITY", "Lung density")
LUNG_REGION = make_private_code("REGION", "Lung region")
LAA_950 = make_private_code("LAA950", "LAA-950")
PERC_15 = make_private_code("PERC15", "Perc15")
EMPHYSEMA = make_private_code("EMPHYSEMA", "Emphysema by density")
TECHNIQUE = make_private_code("TECHNIQUE", "Technique")
KERNEL = make_private_code("KERNEL", "Convolution kernel")
DEPARTURE = make_private_code("DEPARTURE", "Outside the limits for screening")


def make_enum_code(value: str) -> Code:
    """Return the private code for one of the product's enumerated values, such as `high_risk`."""
    return make_private_code(value, value.replace("_", " ").capitalize())
