"""Classifiers as they are stored in a model."""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from cadcore.training import classifiers


def test_tree_arrays_match_scikit_learn():
    generator = np.random.default_rng(0)
    x, y = generator.normal(0, 1, (200, 6)), generator.normal(3, 1, 200)
    forest = ExtraTreesRegressor(10, min_samples_leaf=2, random_state=0).fit(x, y)
    trees = classifiers.to_trees(
        forest.estimators_, [tree.tree_.value[:, 0, 0] for tree in forest.estimators_]
    )
    np.testing.assert_allclose(trees.score(x + 0.1), forest.predict(x + 0.1), atol=2e-3)
