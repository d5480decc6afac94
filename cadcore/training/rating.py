"""Learns a nodule's type and characteristics from readers' ratings."""

import itertools
from collections.abc import Sequence

import numpy as np
from sklearn.metrics import cohen_kappa_score

from cadcore.base_model import Array
from cadcore.risk.characteristics import CHARACTERISTICS, CharacteristicsModel, RuleTree
from cadcore.risk.scorer import Scorer, build_feature_matrix
from cadcore.training import classifiers, selection
from cadcore.training.cases import CaseFeatures
from cadcore.training.data import TrainingData, fit_scorer
from cadcore.training.recipes import select_features

# Only features that can be put into a radiologist's words.
CHARACTERISTICS_FEATURES = select_features("intensity morphology border surroundings planar_shape")


def get_rated_type_index(ratings: Sequence[int]) -> int:
    """Return an index into NODULE_TYPES, from the median texture rating."""
    return int(np.digitize(np.median(ratings), (2.25, 3.75)))


def has_ratings(cohort: Sequence[CaseFeatures]) -> bool:
    """Return whether every case has ratings of every characteristic."""
    return all(name in nodule.case.ratings for nodule in cohort for name in CHARACTERISTICS)


def fit_characteristics_model(
    cohort: Sequence[CaseFeatures], tree_rows: Sequence[CaseFeatures], names: Sequence[str]
) -> CharacteristicsModel:
    """Fit the texture scorer to `cohort`, and the rule trees to features `names` of `tree_rows`."""
    textures = [nodule.case.ratings["texture"] for nodule in cohort]
    types = np.array([get_rated_type_index(ratings) for ratings in textures])
    data = TrainingData(
        build_feature_matrix([nodule.features for nodule in cohort], CHARACTERISTICS_FEATURES),
        np.array([(np.mean(ratings) + np.median(ratings)) / 2 for ratings in textures]),
        np.array([nodule.case.patient_id for nodule in cohort]),
        np.array([len(ratings) / 4 for ratings in textures]),
    )
    out_of_fold_scores = np.zeros(len(cohort))
    for train, test in data.iter_splits(seed=1):
        out_of_fold_scores[test] = _fit_texture(data.select_rows(train)).score(
            [cohort[index].features for index in test]
        )
    x = build_feature_matrix([nodule.features for nodule in tree_rows], names)
    return CharacteristicsModel(
        texture=_fit_texture(data),
        type_cuts=_select_type_thresholds(out_of_fold_scores, types, data.weights),
        trees={
            name: _fit_tree(x, names, [nodule.case.ratings[name] for nodule in tree_rows])
            for name in CHARACTERISTICS
        },
    )


def _fit_texture(data: TrainingData) -> Scorer:
    classifier = classifiers.make_averaging_classifier(
        classifiers.fit_kernel_ridge, classifiers.fit_extra_trees
    )
    return fit_scorer(
        data,
        CHARACTERISTICS_FEATURES,
        [lambda subset: selection.select_by_importance(subset, 40)],
        classifier,
    )


def _select_type_thresholds(scores: Array, types: Array, weights: Array) -> tuple[float, float]:
    def compute_kappa(cuts: tuple[float, float]) -> float:
        predicted = np.digitize(scores, cuts)
        return float(cohen_kappa_score(types, predicted, weights="linear", sample_weight=weights))

    if len(np.unique(types)) < 3:
        return 2.5, 3.7
    return max(itertools.product((2.25, 2.5, 2.75, 3.0), (3.4, 3.55, 3.7, 3.85)), key=compute_kappa)


def _fit_tree(x: Array, names: Sequence[str], ratings: Sequence[Sequence[int]]) -> RuleTree:
    """Fit a tree with one sample for each reader's rating. A leaf gives its ratings' median."""
    medians = np.array(
        [
            np.median(column[np.isfinite(column)]) if np.isfinite(column).any() else 0
            for column in x.T
        ]
    )
    rows = np.repeat(
        np.where(np.isfinite(x), x, medians),
        [len(reader_ratings) for reader_ratings in ratings],
        axis=0,
    )
    model = classifiers.create_entropy_tree(len(rows)).fit(rows, np.concatenate(ratings))
    median_indices = (model.tree_.value[:, 0].cumsum(axis=1) >= 0.5).argmax(axis=1)
    tree = classifiers.to_trees([model], [model.classes_[median_indices]])
    used = np.unique(tree.columns[tree.columns >= 0])
    columns = np.where(tree.columns < 0, -1, np.searchsorted(used, tree.columns))
    return RuleTree(
        features=tuple(names[index] for index in used),
        medians=medians[used],
        tree=tree.replace(columns=columns),
    )
