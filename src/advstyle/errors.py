"""The exceptions that the command line shows as one message, without a traceback."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_CHOICES = 40
_MAX_MESSAGE_LENGTH = 300


class AdvStyleError(Exception):
    """The base class of this package's errors. The message states the cause and the remedy."""


class InputError(AdvStyleError, ValueError):
    """An argument, a setting or an input file is invalid."""


class MissingColumnError(InputError):
    """The data has no column for `role`. An empty `role` means that it has no columns at all."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


class RefusedError(InputError):
    """The images do not give enough evidence to adapt a model safely."""


class TrainingError(AdvStyleError, RuntimeError):
    """Training could not continue."""


def make_unknown_name_error(category: str, name: object, choices: Iterable[str]) -> InputError:
    """Build the error for an invalid name, with the closest valid name as a suggestion.

    Args:
        category: What the name refers to, such as "backbone".
        name: The invalid name.
        choices: The valid names.

    Returns:
        The error, for the caller to raise.
    """
    names = list(choices)
    names_by_lowercase = {choice.lower(): choice for choice in names}
    matches = difflib.get_close_matches(str(name).lower(), names_by_lowercase, n=1, cutoff=0.4)
    suggestion = f" Did you mean {names_by_lowercase[matches[0]]!r}?" if matches else ""
    listing = ", ".join(names[:_MAX_LISTED_CHOICES])
    if len(names) > _MAX_LISTED_CHOICES:
        listing += ", …"
    return InputError(f"Unknown {category} {name!r}.{suggestion} Choose from: {listing or 'nothing'}.")


def format_exception_message(error: BaseException) -> str:
    """Return another library's exception as one truncated line that ends in a period."""
    message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH] or type(error).__name__
    return message.rstrip(".") + "."
