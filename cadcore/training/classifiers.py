"""Classifiers, fitted with scikit-learn and stored as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

from cadcore.base_model import Array
from cadcore.risk.predictors import (
    AveragingPredictor,
    KernelPredictor,
    KnnPredictor,
    LinearPredictor,
    MlpPredictor,
    StackedPredictor,
    TreeEnsemble,
)
from cadcore.training.data import Classifier, TrainingData
from cadcore.training.folds import FOLD_COUNT
from cadcore.training.selection import compute_mutual_information, encode_quartiles


def _to_linear(model: Any) -> LinearPredictor:
    return LinearPredictor(weights=model.coef_.ravel(), bias=float(np.ravel(model.intercept_)[0]))


def to_trees(
    estimators: Sequence[Any], values: Sequence[Array], are_probabilities: bool = False
) -> TreeEnsemble:
    """Convert scikit-learn trees to arrays. `values` holds each tree's output at every node."""
    trees = [estimator.tree_ for estimator in estimators]
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])

    def concatenate_children(side: str) -> Array:
        parts = [getattr(tree, side) + root for tree, root in zip(trees, roots, strict=True)]
        return np.concatenate(parts).astype(np.int32)

    return TreeEnsemble(
        roots=roots,
        columns=np.concatenate([tree.feature.clip(-1) for tree in trees]).astype(np.int16),
        thresholds=np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
        left=concatenate_children("children_left"),
        right=concatenate_children("children_right"),
        values=np.concatenate(values).astype(np.float16),
        values_are_probabilities=are_probabilities,
    )


def _to_probability_trees(estimators: Sequence[Any]) -> TreeEnsemble:
    return to_trees(
        estimators, [tree.tree_.value[:, 0, 1] for tree in estimators], are_probabilities=True
    )


def fit_logistic(data: TrainingData, strength: float = 100.0) -> LinearPredictor:
    """Fit a logistic regression. `strength` is scikit-learn's C, the inverse L2 penalty."""
    return _to_linear(LogisticRegression(C=strength, max_iter=500).fit(data.x, data.y))


def fit_discriminant(data: TrainingData) -> LinearPredictor:
    """Fit a linear discriminant."""
    return _to_linear(LinearDiscriminantAnalysis().fit(data.x, data.y))


def fit_lasso(data: TrainingData) -> LinearPredictor:
    """Fit an L1 logistic regression, with the penalty of minimum deviance in repeated CV."""

    def create_model(strength: float) -> LogisticRegression:
        return LogisticRegression(
            C=strength, l1_ratio=1, solver="liblinear", tol=0.01, random_state=0
        )

    def compute_deviance(strength: float) -> float:
        return sum(
            log_loss(
                data.y[test],
                create_model(strength)
                .fit(data.x[train], data.y[train])
                .predict_proba(data.x[test]),
                labels=[0, 1],
                normalize=False,
            )
            for seed in (2, 3)
            for train, test in data.iter_splits(seed)
        )

    return _to_linear(
        create_model(min((0.03, 0.1, 0.3, 1.0), key=compute_deviance)).fit(data.x, data.y)
    )


def fit_network(data: TrainingData, **settings: Any) -> MlpPredictor:
    """Fit a one-layer perceptron. `settings` override the parameters of MLPClassifier."""
    defaults = {"hidden_layer_sizes": 5, "alpha": 3.0, "solver": "lbfgs", "random_state": 0}
    model = MLPClassifier(activation="tanh", max_iter=80, **(defaults | settings))
    model.fit(data.x, data.y)
    output = LinearPredictor(weights=model.coefs_[1].ravel(), bias=float(model.intercepts_[1][0]))
    return MlpPredictor(weights=model.coefs_[0], biases=model.intercepts_[0], output=output)


def fit_network_ensemble(data: TrainingData) -> AveragingPredictor:
    """Fit ten networks, each the better of two random settings on held-out patients."""
    rng = np.random.default_rng(0)
    members = []
    for train, test in [*data.iter_splits(seed=2), *data.iter_splits(seed=3)]:
        trials = [
            fit_network(
                data.select_rows(train),
                solver="sgd",
                hidden_layer_sizes=int(rng.integers(3, 12)),
                learning_rate_init=10 ** rng.uniform(-2, -1),
                momentum=rng.uniform(0.5, 0.95),
                alpha=10 ** rng.uniform(-2, 0.5),
                batch_size=min(200, len(train)),
                random_state=int(rng.integers(1 << 30)),
            )
            for _ in range(2)
        ]
        sign, rows = 1 - 2 * data.y[test], data.x[test]
        losses = [np.logaddexp(0, sign * trial.score(rows)).mean() for trial in trials]
        members.append(trials[int(np.argmin(losses))])
    return AveragingPredictor(parts=tuple(members))


def fit_forest_with_summary(data: TrainingData) -> StackedPredictor:
    """Fit a forest whose extra input is a three-level "cancerlike" score, learned out of fold."""
    summary = LogisticRegression(C=0.1, max_iter=500)
    scores = cross_val_predict(
        summary, data.x, data.y, cv=list(data.iter_splits(seed=2)), method="decision_function"
    )
    cuts = np.quantile(scores, [1 / 3, 2 / 3])
    # The 5,000 trees are divided among the ensemble's five members.
    forest = RandomForestClassifier(5000 // FOLD_COUNT, random_state=0)
    forest.fit(np.column_stack([data.x, np.digitize(scores, cuts)]), data.y)
    return StackedPredictor(
        summary=_to_linear(summary.fit(data.x, data.y)),
        cuts=cuts,
        classifier=_to_probability_trees(forest.estimators_),
    )


def fit_weighted_neighbours(data: TrainingData) -> KnnPredictor:
    """Fit 25 nearest neighbours, with each feature scaled by its information gain ratio."""
    codes = encode_quartiles(data.x)
    split_entropy = stats.entropy([(codes == code).mean(axis=0) for code in range(4)], base=2)
    scales = compute_mutual_information(codes, data.y) / np.maximum(split_entropy, 0.1)
    support = (data.x * scales).astype(np.float32)
    return KnnPredictor(support=support, scales=scales, labels=data.y, count=25)


def create_entropy_tree(row_count: int) -> DecisionTreeClassifier:
    """Create an unfitted tree that is shallow enough for its rule to read as a sentence."""
    return DecisionTreeClassifier(
        criterion="entropy",
        max_depth=4,
        min_samples_leaf=max(3, row_count // 50),
        ccp_alpha=0.004,
        random_state=0,
    )


def fit_entropy_tree(data: TrainingData) -> TreeEnsemble:
    """Fit one decision tree."""
    return _to_probability_trees([create_entropy_tree(len(data.y)).fit(data.x, data.y)])


def fit_kernel_ridge(data: TrainingData) -> KernelPredictor:
    """Fit an RBF kernel ridge regression, with support vectors quantized to int8."""
    # Normal scores lie within 2.4 either way, so a byte holds each finely enough.
    support, mean = np.rint(data.x / KernelPredictor.STEP).astype(np.int8), float(data.y.mean())
    gamma = 0.25 / data.x.shape[1]
    model = KernelRidge(alpha=0.2, kernel="rbf", gamma=gamma)
    model.fit(support * KernelPredictor.STEP, data.y - mean, data.weights)
    return KernelPredictor(
        support=support, gamma=gamma, output=LinearPredictor(weights=model.dual_coef_, bias=mean)
    )


def fit_extra_trees(data: TrainingData) -> TreeEnsemble:
    """Fit a regression ensemble of extremely randomized trees."""
    forest = ExtraTreesRegressor(40, min_samples_leaf=3, max_features=0.25, random_state=0)
    estimators = forest.fit(data.x, data.y, data.weights).estimators_
    return to_trees(estimators, [tree.tree_.value[:, 0, 0] for tree in estimators])


def fit_graded_logistic(data: TrainingData) -> LinearPredictor:
    """Fit to graded labels, weighted by their distance from 0.5, and score on about their scale."""
    model = LogisticRegression(C=0.03, max_iter=500)
    fitted = _to_linear(model.fit(data.x, data.y > 0.5, data.weights * np.abs(2 * data.y - 1)))
    return LinearPredictor(weights=fitted.weights / 8, bias=fitted.bias / 8)


def make_averaging_classifier(*classifiers: Classifier) -> Classifier:
    """Return a classifier that fits each of `classifiers` and averages their scores."""
    return lambda data: AveragingPredictor(
        parts=tuple(classifier(data) for classifier in classifiers)
    )
