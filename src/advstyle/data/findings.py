"""Problems detected in a data set, and the formatting of their messages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from advstyle.data.catalog import Catalog
from advstyle.data.decode import MAX_PIXELS, ImageDecodeError, ImageTooLargeError
from advstyle.errors import InputError


@dataclass(frozen=True)
class Finding:
    """One problem: its type identifier, a summary sentence and the affected cases."""

    kind: str
    summary: str
    cases: Sequence[str] = ()
    fatal: bool = False  # whether it prevents training

    def format_lines(self, limit: int) -> str:
        """Return the summary and up to `limit` cases, one per line."""
        return "\n  ".join([self.summary, *self._truncate_cases(limit)])

    def format_brief(self) -> str:
        """Return the summary and up to three cases, on one line."""
        return f"{self.summary} {'; '.join(self._truncate_cases(3))}".rstrip()

    def _truncate_cases(self, limit: int) -> list[str]:
        omitted_count = len(self.cases) - limit
        return [*self.cases[:limit], *([f"and {omitted_count:,} more"] if omitted_count > 0 else [])]


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural."""
    if count == 1:
        return f"{count} {noun}"
    if noun.endswith(("ty", "ry")):
        return f"{count:,} {noun[:-1]}ies"
    return f"{count:,} {noun}es" if noun.endswith("s") else f"{count:,} {noun}s"


def format_list(names: Sequence[str], separator: str = ", ", most: int = 6) -> str:
    """Join the first `names` with `separator`, and append the number of omitted ones."""
    omitted_count = len(names) - most
    return separator.join(names[:most]) + (f" (and {omitted_count:,} more)" if omitted_count > 0 else "")


def describe_decode_errors(catalog: Catalog, errors: Mapping[int, ImageDecodeError]) -> list[Finding]:
    """Return fatal findings for the unreadable and the oversized images among `errors`."""
    findings = []
    for issue_type, is_too_large, advice in (
        ("unreadable", False, "cannot be read. Replace or remove:"),
        ("too-large", True, f"over {MAX_PIXELS // 10**6} megapixels. Shrink or remove:"),
    ):
        cases = [
            f"{catalog.names[index]}: {error.reason}"
            for index, error in errors.items()
            if isinstance(error, ImageTooLargeError) == is_too_large
        ]
        if cases:
            findings.append(Finding(issue_type, f"{format_count(len(cases), 'image')} {advice}", cases, fatal=True))
    return findings


def raise_if_fatal(findings: Iterable[Finding]) -> None:
    """Raise one `InputError` that lists all fatal `findings`, if there are any."""
    if fatal := [finding.format_lines(20) for finding in findings if finding.fatal]:
        raise InputError("\n".join(fatal))
