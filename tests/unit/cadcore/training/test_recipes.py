"""The recipes' feature lists."""

from cadcore.features.catalogue import CATALOGUE
from cadcore.features.roi import PARENCHYMA_REGIONS
from cadcore.training.recipes import BAND_STUDY, RECIPES


def test_recipes_exclude_size_dependent_parenchyma_features():
    for recipe in (*RECIPES.values(), *BAND_STUDY):
        entries = [CATALOGUE[name] for name in recipe.features]
        assert not [
            entry
            for entry in entries
            if entry.region in PARENCHYMA_REGIONS and entry.feature.size_dependent
        ]
