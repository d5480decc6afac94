"""Recipes: which features, selectors, classifier and thresholds make a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cadcore.base_model import Array
from cadcore.errors import InputError
from cadcore.features.catalogue import CATALOGUE
from cadcore.risk.model import OUTCOME_NETWORK_FEATURE
from cadcore.training import classifiers, selection, thresholds
from cadcore.training.data import Classifier, Selector


def select_features(families: str, regions: str = "nodule", size: bool = True) -> tuple[str, ...]:
    """Return the features of the space-separated `families` and `regions`.

    `size=False` drops size-dependent features. A band's size follows from the nodule's and the
    window's, so it is always dropped.
    """
    return tuple(
        name
        for name, spec in CATALOGUE.items()
        if spec.family.name in families.split()
        and spec.region in regions.split()
        and not (spec.feature.size_dependent and (spec.is_perinodular or not size))
    )


@dataclass(frozen=True)
class Recipe:
    """The specification of an image model. `cutoff` and `classes` choose its thresholds."""

    name: str
    features: tuple[str, ...]
    selectors: Sequence[Selector]
    classifier: Classifier
    cutoff: Callable[[Array, Array], float] = thresholds.get_default_cutoff
    # Used by a model trained on outcomes; one trained on ratings keeps Lung-RADS's risk bands.
    classes: Callable[[Array, Array], tuple[float, float]] = thresholds.find_min_cost_thresholds
    # Learn the mean rating where the cohort has one, so that nodules rated 3 count too.
    graded: bool = False
    per_reader: bool = False
    without_calcified: bool = False


_TEXTURE = "run_length size_zone grey_tone"
_RISK_FACTORS = tuple(f"patient.{name}" for name in ("age", "sex", "pack_years", "upper_lobe"))
_LUNG = select_features("lung", "lungs lobe")
_SHAPE = select_features("morphology border")
_PLANAR = select_features("planar_shape planar_texture")

_PERINODE = Recipe(
    "perinode",
    select_features("morphology border surroundings wavelet")
    + _PLANAR
    + select_features("intensity", "nodule core margin near far")
    + select_features(f"intensity cooccurrence {_TEXTURE}", "band25 band50 band75")
    + select_features("laws", "band25 band50"),
    (),
    classifiers.make_averaging_classifier(
        classifiers.fit_kernel_ridge, classifiers.fit_extra_trees, classifiers.fit_graded_logistic
    ),
    thresholds.find_youden_cutoff,
    graded=True,
)
_DILGER = Recipe(
    "dilger-research",
    select_features("intensity laws", "nodule ring50") + _SHAPE + _LUNG,
    (selection.select_univariate, selection.select_forward_by_vote),
    classifiers.fit_network,
    classes=thresholds.find_dilger_thresholds,
)
_LOGISTIC = Recipe(
    "jirapatnakul-logistic",
    select_features("intensity morphology"),
    (selection.select_stepwise_aic,),
    classifiers.fit_logistic,
)
_NEIGHBOURS = replace(
    _LOGISTIC,
    name="jirapatnakul-neighbours",
    selectors=(),
    classifier=classifiers.fit_weighted_neighbours,
)
_SIZE_VARIANTS = {
    "no-size": select_features("intensity morphology", size=False),
    "2d": select_features("planar_shape"),
    "2d-no-size": select_features("planar_shape", size=False),
}

RECIPES = {
    recipe.name: recipe
    for recipe in (
        _PERINODE,
        replace(
            _PERINODE,
            name="perinode-history",
            features=_PERINODE.features + select_features("risk_factors change", "patient change"),
        ),
        _DILGER,
        replace(_DILGER, name="dilger-research-lda", classifier=classifiers.fit_discriminant),
        replace(
            _DILGER,
            name="dilger-clinical",
            features=select_features("intensity laws_planar", "nodule ring50")
            + _SHAPE
            + _RISK_FACTORS,
            selectors=(),
            classifier=classifiers.fit_lasso,
        ),
        Recipe(
            "uthoff",
            select_features(f"intensity laws {_TEXTURE}", "nodule band25 band50 band75") + _SHAPE,
            (selection.select_medoids, selection.select_by_information),
            classifiers.fit_network_ensemble,
            thresholds.find_youden_cutoff,
        ),
        Recipe(
            "huang",
            select_features("morphology surroundings wavelet")
            + select_features(f"intensity cooccurrence {_TEXTURE}", "nodule core margin ring50")
            + _LUNG
            + ("patient.pack_years",),
            (selection.drop_correlated, selection.select_by_forest_rank),
            classifiers.fit_forest_with_summary,
            without_calcified=True,
        ),
        _LOGISTIC,
        _NEIGHBOURS,
        *(
            replace(recipe, name=f"{recipe.name}-{variant}", features=features)
            for recipe in (_LOGISTIC, _NEIGHBOURS)
            for variant, features in _SIZE_VARIANTS.items()
        ),
        Recipe("horsthemke", _PLANAR, (), classifiers.fit_entropy_tree, per_reader=True),
    )
}


# One classifier throughout, so that only the amount of parenchyma differs.
BAND_STUDY = tuple(
    Recipe(
        " + ".join(["nodule", *regions.split()]),
        select_features(f"intensity laws {_TEXTURE}", f"nodule {regions}") + _SHAPE,
        (),
        partial(classifiers.fit_logistic, strength=0.03),
    )
    for regions in (
        "",
        *(f"ring{percent}" for percent in (10, 20, 30, 40, 50, 75)),
        "peel",
        *(f"band{percent}" for percent in (25, 50, 75, 100)),
        "band25 band50",
        "band25 band50 band75",
        "band25 band50 band75 band100",
    )
)


# It calibrates the logit of a fine-tuned network. It needs PyTorch, so it is not among RECIPES.
NETWORK_RECIPE = Recipe(
    "network",
    (OUTCOME_NETWORK_FEATURE,),
    (),
    classifiers.fit_logistic,
    thresholds.find_youden_cutoff,
)


def get_recipe(name: str) -> Recipe:
    """Return the recipe `name`, ignoring case."""
    recipes = RECIPES | {NETWORK_RECIPE.name: NETWORK_RECIPE}
    if name.lower() not in recipes:
        raise InputError(f"there is no recipe {name!r}; choose one of {', '.join(recipes)}")
    return recipes[name.lower()]
