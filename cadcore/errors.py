"""The exception for unusable input."""


class InputError(Exception):
    """User-supplied input is unusable. The message names the cause, and never a patient."""
