"""Feature selectors. Each returns the indices of the columns to keep."""

import numpy as np
from scipy import special, stats
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, silhouette_samples

from cadcore.base_model import Array
from cadcore.training.data import TrainingData


def select_univariate(data: TrainingData) -> Array:
    """Select by t-test where Jarque-Bera finds both classes normal, and otherwise by rank sums."""
    negatives, positives = data.x[data.y == 0], data.x[data.y == 1]
    p = stats.ranksums(negatives, positives).pvalue
    varied = np.flatnonzero((np.ptp(negatives, axis=0) > 0) & (np.ptp(positives, axis=0) > 0))
    negatives, positives = negatives[:, varied], positives[:, varied]
    normal = (
        np.minimum(*(stats.jarque_bera(group, axis=0).pvalue for group in (negatives, positives)))
        > 0.05
    )
    equal = stats.bartlett(negatives, positives, axis=0).pvalue > 0.05
    by_t = np.where(
        equal,
        *(
            stats.ttest_ind(negatives, positives, equal_var=equal_var).pvalue
            for equal_var in (True, False)
        ),
    )
    p[varied[normal]] = by_t[normal]
    return np.flatnonzero(p <= max(0.05, p.min()))


def select_forward_by_vote(data: TrainingData) -> Array:
    """Add the feature that most folds' linear discriminants prefer, up to one per ten cases."""
    folds = []
    for train, test in data.iter_splits(seed=2):
        table = np.column_stack([data.x, data.y])
        folds.append((train, test, table - table[train].mean(axis=0)))
    selected: list[int] = []
    best = np.inf
    while len(selected) < min(max(1, len(data.y) // 10), data.x.shape[1]):
        errors = []
        for train, test, table in folds:
            x, y = table[:, :-1], table[:, -1]
            slopes = y[train] @ x[train] / ((x[train] ** 2).sum(axis=0) + 1e-6)
            errors.append(((y[test, None] - x[test] * slopes) ** 2).sum(axis=0))
        total = np.sum(errors, axis=0)
        total[selected] = np.inf
        votes = np.bincount(np.argmin(errors, axis=1), minlength=len(total))
        majority = votes.max() > len(folds) / 2 and total[votes.argmax()] < best
        best_column = int(votes.argmax() if majority else total.argmin())
        if total[best_column] >= 0.995 * best:
            break
        best = total[best_column]
        selected.append(best_column)
        # Regress the selected column out of the label and every other feature.
        for train, _, table in folds:
            column = table[:, best_column].copy()
            table -= np.outer(
                column, column[train] @ table[train] / (column[train] @ column[train] + 1e-6)
            )
    return np.array(selected)


def select_medoids(data: TrainingData) -> Array:
    """Select one medoid per correlated cluster, with k by the silhouette of non-singletons."""
    distance = (1 - np.abs(np.corrcoef(data.x.T))).clip(0)
    np.fill_diagonal(distance, 0)
    # Farthest-first starts make the result repeatable.
    starts = [int(distance.sum(axis=0).argmin())]
    nearest = distance[starts[0]].copy()
    while len(starts) < len(distance) // 2 and nearest.max() > 1e-9:
        starts.append(int(nearest.argmax()))
        np.minimum(nearest, distance[starts[-1]], out=nearest)
    best, best_score = np.arange(len(distance)), -1.0
    if len(starts) <= 2:
        return best
    for k in sorted({max(2, len(starts) * n // 4) for n in (1, 2, 3, 4)}):
        centres = np.array(starts[:k])
        for _ in range(4):
            cluster = distance[:, centres].argmin(axis=1)
            groups = [np.flatnonzero(cluster == n) for n in np.unique(cluster)]
            centres = np.array(
                [group[distance[np.ix_(group, group)].sum(axis=0).argmin()] for group in groups]
            )
        silhouette = silhouette_samples(distance, cluster, metric="precomputed")
        score = silhouette[np.bincount(cluster)[cluster] > 1].mean()
        if score > best_score:
            best, best_score = centres, score
    return best


def encode_quartiles(x: Array) -> Array:
    """Return the quartile, from 0 to 3, of each normal score in `x`."""
    return np.digitize(x, special.ndtri([0.25, 0.5, 0.75]))


def compute_mutual_information(codes: Array, variable: Array) -> Array:
    """Return the mutual information in bits of each column of `codes` with a coded `variable`."""
    joint = np.stack([(codes == a).T @ np.eye(4)[variable.astype(int)] for a in range(4)], axis=1)
    joint /= len(variable)
    independent = joint.sum(axis=2, keepdims=True) * joint.sum(axis=1, keepdims=True)
    return np.asarray(special.rel_entr(joint, independent).sum(axis=(1, 2)) / np.log(2))


def select_by_information(data: TrainingData) -> Array:
    """Add by relevance minus mean redundancy until the sum peaks, up to one per five cases."""
    codes = encode_quartiles(data.x)
    relevance = compute_mutual_information(codes, data.y)
    redundancy = np.zeros_like(relevance)
    order: list[int] = []
    gains = []
    for _ in range(min(max(1, len(data.y) // 5), len(relevance))):
        gain = relevance - redundancy / max(1, len(order))
        gain[order] = -np.inf
        order.append(int(gain.argmax()))
        gains.append(gain.max())
        redundancy += compute_mutual_information(codes, codes[:, order[-1]])
    return np.array(order[: np.cumsum(gains).argmax() + 1])


def drop_correlated(data: TrainingData) -> Array:
    """Drop each column whose absolute correlation with an earlier selected one exceeds 0.95."""
    similar = np.abs(np.corrcoef(data.x.T)) > 0.95
    selected: list[int] = []
    for column in range(len(similar)):
        if not similar[column, selected].any():
            selected.append(column)
    return np.array(selected)


def select_by_forest_rank(data: TrainingData, count: int = 38) -> Array:
    """Select the `count` features that rank highest most often in forests over five folds."""
    score = np.zeros(data.x.shape[1])
    for train, _ in data.iter_splits(seed=2):
        forest = RandomForestClassifier(60, random_state=0).fit(data.x[train], data.y[train])
        score[np.argsort(-forest.feature_importances_)[:count]] += 1
        score += forest.feature_importances_
    return np.argsort(-score)[:count]


def select_by_importance(data: TrainingData, count: int) -> Array:
    """Select the `count` features of highest extra-trees importance for a graded target."""
    forest = ExtraTreesRegressor(60, min_samples_leaf=3, max_features=0.2, random_state=0)
    return np.argsort(-forest.fit(data.x, data.y, data.weights).feature_importances_)[:count]


def select_stepwise_aic(data: TrainingData) -> Array:
    """Add the feature with the best score test, or drop one, while the AIC falls."""

    def fit_columns(columns: list[int]) -> tuple[float, Array]:
        p = np.full(len(data.y), data.y.mean())
        if columns:
            model = LogisticRegression(C=100, solver="newton-cholesky")
            p = model.fit(data.x[:, columns], data.y).predict_proba(data.x[:, columns])[:, 1]
        return 2 * log_loss(data.y, p, normalize=False) + 2 * len(columns), p

    selected: list[int] = []
    best, p = fit_columns(selected)
    while len(selected) < min(data.x.shape[1], max(1, len(data.y) // 10)):
        root = np.sqrt(p * (1 - p))[:, None]
        basis, _ = np.linalg.qr(root * np.column_stack([np.ones(len(p)), data.x[:, selected]]))
        residuals = root * data.x - basis @ (basis.T @ (root * data.x))
        score = ((data.y - p) @ data.x) ** 2 / ((residuals**2).sum(axis=0) + 1e-6)
        score[selected] = -1
        options = [[*selected, int(score.argmax())]]
        if fit_columns(options[0])[0] >= best and selected:
            options = [
                [n for n in selected if n != dropped] for dropped in selected if len(selected) > 1
            ]
        trials = [(*fit_columns(option), option) for option in options]
        if not trials or (min(aic for aic, *_ in trials) >= best and selected):
            break
        best, p, selected = min(trials, key=lambda trial: trial[0])
    return np.array(selected)
