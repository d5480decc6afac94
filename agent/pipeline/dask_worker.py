"""Preload module for `dask worker --preload`, which loads the models before the first study."""

from agent.pipeline.analysis.tasks import warm_up


def dask_setup(_worker: object) -> None:
    """Warm up the worker process. Dask calls this function by its name."""
    warm_up(None)
