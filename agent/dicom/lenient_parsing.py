"""Disables pydicom's validation, which real files fail, and its warnings, which may quote a name."""

import warnings
from contextlib import ExitStack

from pydicom import config

from agent.runtime.scoped_settings import ScopedOverride, override_attribute, suppress_logger


def _disable_validation(exit_stack: ExitStack) -> None:
    for mode in ("reading_validation_mode", "writing_validation_mode"):
        override_attribute(exit_stack, config.settings, mode, config.IGNORE)
    for library in ("pydicom", "highdicom"):
        suppress_logger(exit_stack, library)
    exit_stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"(pydicom|highdicom)\b")


lenient_parsing = ScopedOverride(_disable_validation)
