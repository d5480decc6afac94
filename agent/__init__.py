"""The DICOM node: networking, storage, jobs, screening management, the web application and the CLI."""

from functools import cache

PRODUCT = "Perinode"


@cache
def get_version() -> str:
    """Return the version of the installed `perinode` distribution."""
    from importlib import metadata

    return metadata.version("perinode")
