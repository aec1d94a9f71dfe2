"""User options for the properties of a data set that cannot be inferred from its files."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

_COLUMN_ROLES = ("path", "label", "domain", "split", "group")


def _make_option(help: str) -> Any:
    return field(default=None, metadata={"help": help})


@dataclass(frozen=True)
class DataOptions:
    """The keywords and flags of the commands that read data.

    A column option of None is inferred. The value "none" declares that the data has no such column.
    """

    split_lists: str | Path | None = field(default=None, metadata={"help": "A directory of official split lists."})
    path_column: str | None = _make_option("The column of the images' paths or ids.")
    label_column: str | None = _make_option("The column of classes or identities.")
    domain_column: str | None = _make_option("The column of domains, such as a line or a hospital; or none.")
    split_column: str | None = _make_option("The column of train, val and test; or none.")
    group: str | None = _make_option(
        "A column, such as patient_id or lot, whose images stay on one side of the validation split; or none."
    )

    @classmethod
    def pop_from(cls, keywords: dict[str, Any]) -> "DataOptions":
        """Remove the data options from `keywords`, and return them."""
        return cls(**{option.name: keywords.pop(option.name, None) for option in fields(cls)})

    def get_column_options(self) -> dict[str, str]:
        """Return the column options that are set, by keyword."""
        return {name: str(value) for name, value in vars(self).items() if value is not None and name != "split_lists"}

    def get_columns_by_role(self) -> dict[str, str]:
        """Return the column name for each role that is set, or "" if its value is "none"."""
        names = (self.path_column, self.label_column, self.domain_column, self.split_column, self.group)
        names_by_role = {role: str(name) for role, name in zip(_COLUMN_ROLES, names, strict=True) if name is not None}
        return {role: "" if name.lower() == "none" else name for role, name in names_by_role.items()}


DEFAULT_DATA_OPTIONS = DataOptions()
