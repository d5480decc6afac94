"""Scenarios for `NodeHarness.start_from_snapshot` that several test modules share."""

from tests.support.factories import ONE_LESION, make_annotation_sr, make_ct_series, make_phantom


def analyze_annotated_study(node, lesions=ONE_LESION, days_ago=0, annotated=None, **attributes):
    """Analyze a CT of `lesions`, and return its images. `annotated` defaults to all of them."""
    images = make_ct_series(make_phantom(lesions), days_ago, **attributes)
    annotated = lesions if annotated is None else annotated
    annotations = [make_annotation_sr(images, make_phantom(annotated))] if annotated else []
    node.analyze(images, *annotations)
    return images
