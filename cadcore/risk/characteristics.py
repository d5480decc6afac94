"""Models of a nodule's texture and of its seven characteristics, each explained by a rule."""

import numpy as np

from cadcore.base_model import Array, FrozenModel
from cadcore.features.catalogue import CATALOGUE
from cadcore.findings import Characteristic, NoduleType
from cadcore.risk.predictors import TreeEnsemble
from cadcore.risk.scorer import Features, Scorer, build_feature_matrix

CHARACTERISTICS = (
    "malignancy",
    "margin",
    "spiculation",
    "subtlety",
    "texture",
    "lobulation",
    "sphericity",
)
NODULE_TYPES: tuple[NoduleType, ...] = ("non_solid", "part_solid", "solid")
SPICULATED_RATING = 3


class RuleTree(FrozenModel):
    """A decision tree that predicts the rating of one characteristic."""

    features: tuple[str, ...]
    medians: Array
    tree: TreeEnsemble

    def predict_with_rule(self, features: Features) -> Characteristic:
        """Return the rating for `features`, with the conditions on its decision path as text."""
        row = build_feature_matrix([features], self.features)
        row = np.where(np.isnan(row), self.medians, row)
        node, conditions = 0, {}
        while (column := self.tree.columns[node]) >= 0:
            child = int(self.tree.advance_nodes(row, np.array([[node]]))[0, 0])
            spec = CATALOGUE[self.features[column]]
            comparison = "at most" if child == self.tree.left[node] else "over"
            bound = np.format_float_positional(self.tree.thresholds[node], 3, False, False, "-")
            # A later test in the same direction is the tighter one.
            conditions[column, comparison] = (
                f"{spec.description} {comparison} {bound} {spec.feature.unit}".strip()
            )
            node = child
        rule = "; ".join(conditions.values()) or "the commonest rating"
        return Characteristic(rating=int(self.tree.values[node]), rule=rule)


class CharacteristicsModel(FrozenModel):
    """The models that are trained on readers' ratings of appearance."""

    texture: Scorer
    type_cuts: tuple[float, float]
    trees: dict[str, RuleTree]

    @property
    def features(self) -> set[str]:
        """The names of all features that it needs."""
        return {
            *self.texture.features,
            *(name for tree in self.trees.values() for name in tree.features),
        }

    def predict_characteristics(self, features: Features) -> dict[str, Characteristic]:
        """Return the rating and the rule of each characteristic, by name."""
        return {name: tree.predict_with_rule(features) for name, tree in self.trees.items()}
