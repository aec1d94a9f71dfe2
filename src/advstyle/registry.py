"""A registry of named components, such as style methods, objectives, tasks and data layouts."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import cast

from advstyle.errors import InputError, make_unknown_name_error


class Registry[T]:
    """Maps names to the components that the modules of one package register.

    Args:
        category: The type of component, for error messages.
        package: The package whose modules are imported to find all components.
        importable: Whether a name of the form `module:attribute` is imported from outside the package.
    """

    def __init__(self, category: str, package: str, *, importable: bool = False) -> None:
        self._category = category
        self._package = package
        self._importable = importable
        self._entries: dict[str, T] = {}

    def register[Entry](self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that registers its argument under `name`."""

        def add_entry(entry: Entry) -> Entry:
            self._entries[name] = cast(T, entry)
            return entry

        return add_entry

    def list_names(self) -> list[str]:
        """Import every module of the package, and return the sorted names."""
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return sorted(self._entries)

    def __getitem__(self, name: str) -> T:
        if self._importable and ":" in name:
            try:
                return cast(T, pkgutil.resolve_name(name))
            except (ImportError, AttributeError, ValueError) as error:
                raise InputError(
                    f"Cannot import the {self._category} {name!r}: {error}. Is its directory on PYTHONPATH?"
                ) from error
        if name not in self._entries and name not in self.list_names():
            raise make_unknown_name_error(self._category, name, self.list_names())
        return self._entries[name]
