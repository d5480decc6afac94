"""Lesions, settings and snapshot scenarios that the screening and review tests share."""

from agent.demo.phantom import Lesion
from tests.support.factories import LOWER, TWO_LESIONS, UPPER
from tests.support.scenarios import analyze_annotated_study

SMALL_LESION = (Lesion(UPPER, 7),)
LARGE_LESION = (Lesion(UPPER, 16),)
LARGE_AND_TINY_LESIONS = (Lesion(UPPER, 18), Lesion(LOWER, 4.5))
# `TWO_LESIONS`, after the first has grown.
GROWN_LESIONS = (Lesion(UPPER, 13), TWO_LESIONS[1])

SR_ONLY = {"pacs": {"outputs": ["sr"]}}
SR_AND_SEG = {"pacs": {"outputs": ["sr", "seg"]}}


def analyze_follow_up(node, lesions, prior_days_ago=365, days_ago=0):
    """Analyze an annotated prior of `lesions` and an unannotated follow-up. Return both series."""
    prior = analyze_annotated_study(node, lesions, prior_days_ago)
    return prior, analyze_annotated_study(node, lesions, days_ago, annotated=())
