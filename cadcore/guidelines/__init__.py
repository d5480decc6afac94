"""The guidelines, behind one interface."""

from cadcore.findings import GuidelineName
from cadcore.guidelines.bts import Bts
from cadcore.guidelines.fleischner import Fleischner
from cadcore.guidelines.interface import Guideline
from cadcore.guidelines.lung_rads import LungRads

GUIDELINES: dict[GuidelineName, Guideline] = {
    guideline.name: guideline for guideline in (LungRads(), Fleischner(), Bts())
}
