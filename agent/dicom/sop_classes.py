"""The SOP classes and transfer syntaxes that the node reads and writes."""

from pydicom import uid

CT_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
LABEL_MAP_STORAGE = uid.UID("1.2.840.10008.5.1.4.1.1.66.7")
ANNOTATION_CLASSES = (
    uid.SegmentationStorage,
    LABEL_MAP_STORAGE,
    uid.EnhancedSRStorage,
    uid.ComprehensiveSRStorage,
    uid.Comprehensive3DSRStorage,
    uid.ChestCADSRStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.RTStructureSetStorage,
    uid.KeyObjectSelectionDocumentStorage,
)
# Series of these modalities are retrieved from an archive, and read for annotations.
ANNOTATION_MODALITIES = ("SEG", "SR", "PR", "RTSTRUCT", "KO")
RESULT_CLASSES = {
    "sr": uid.Comprehensive3DSRStorage,
    "seg": uid.SegmentationStorage,
    **dict.fromkeys(("summary", "captures", "all_captures"), uid.SecondaryCaptureImageStorage),
    "gsps": uid.GrayscaleSoftcopyPresentationStateStorage,
    "cad_sr": uid.ChestCADSRStorage,
    "pdf": uid.EncapsulatedPDFStorage,
    "rejection_note": uid.KeyObjectSelectionDocumentStorage,
}
DECODABLE_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.RLELossless,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.JPEGLSNearLossless,
)
