"""Resolves a run's settings. Keywords override the settings file, which overrides the recipe."""

import functools
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from advstyle.errors import InputError, make_unknown_name_error
from advstyle.settings.base import SETTINGS_CLASSES, Settings, get_all_fields, round_up_to_patches
from advstyle.settings.values import normalize_keys, read_yaml


def resolve_settings(config: str | Path | None = None, **keywords: Any) -> Settings:
    """Return the complete settings of a run.

    Args:
        config: A YAML file of settings.
        **keywords: Settings that override the file. A value of None is ignored.

    Returns:
        An instance of the task's `Settings` subclass.

    Raises:
        InputError: If a name or value is invalid, or a setting belongs to another task.
    """
    return apply_recipe(read_user_settings(config, keywords))


def read_user_settings(config: str | Path | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed settings of the file `config` and of `keywords`, without any recipe's defaults."""
    overrides = parse_settings({name: value for name, value in keywords.items() if value is not None})
    if overrides.get("epochs") and overrides.get("steps"):
        raise InputError(f"Set either `epochs={overrides['epochs']}` or `steps={overrides['steps']}`, not both.")
    file_settings = parse_settings(read_yaml(config)) if config else {}
    return merge_settings(file_settings, overrides)


def apply_recipe(*layers: Mapping[str, Any]) -> Settings:
    """Merge `layers` of parsed settings, the last with the highest priority, and fill the rest from their recipe."""
    user: dict[str, Any] = functools.reduce(merge_settings, layers, {})
    settings_class = _get_settings_class(user)
    _drop_other_tasks_settings(user, settings_class)

    recipe_name = user.get("recipe", "default")
    if recipe_name not in settings_class.recipes:
        raise make_unknown_name_error("recipe", recipe_name, settings_class.recipes)
    defaults = settings_class.recipes[recipe_name](user)

    values = dict(settings_class(**merge_settings(defaults, user)))
    values["image_size"] = round_up_to_patches(values["backbone"], values["image_size"])
    return settings_class.model_construct(set(user), **values)


def resolve_with_overrides[T: Settings](settings: T, **overrides: Any) -> T:
    """Resolve `settings` again, as if the user had also set `overrides`."""
    user = {name: getattr(settings, name) for name in settings.model_fields_set}
    resolved = apply_recipe(user, overrides)
    assert isinstance(resolved, type(settings))
    return resolved


def load_stored_settings(record: Mapping[str, Any]) -> Settings:
    """Return the settings of a `Settings.to_record` result. No recipe is applied."""
    values = parse_settings(record)
    settings_class = _get_settings_class(values)
    return settings_class(**{name: values[name] for name in values.keys() & settings_class.model_fields.keys()})


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`.

    Dictionaries such as `method_options` merge by key. An override of `epochs` or `steps` replaces both.
    """
    merged = dict(base)
    if overrides.get("epochs") or overrides.get("steps"):
        merged.update(epochs=None, steps=None)
    for name, value in overrides.items():
        merged[name] = {**(base.get(name) or {}), **value} if isinstance(value, dict) else value
    return merged


def parse_settings(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Convert settings of any task, as written in flags, YAML or Python, to their declared names and types.

    Raises:
        InputError: If a name is unknown or a value is invalid.
    """
    normalized = normalize_keys(values, get_all_fields(), "setting")
    return {name: _parse_value(name, value) for name, value in normalized.items()}


def _parse_value(name: str, value: Any) -> Any:
    try:
        return _get_adapter(name).validate_python(value)
    except ValidationError as error:
        annotation = get_all_fields()[name].annotation
        if get_origin(annotation) is Literal:
            raise make_unknown_name_error(name, value, get_args(annotation)) from None
        reason = re.sub("^(Input should be|Value error,) ", "", error.errors()[0]["msg"])
        raise InputError(f"Invalid `{name}={reprlib.repr(value)}`: expected {reason}.") from None


@functools.cache
def _get_adapter(name: str) -> TypeAdapter[Any]:
    field = get_all_fields()[name]
    annotation: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(annotation, config={"str_strip_whitespace": True, "allow_inf_nan": False})


def _get_settings_class(values: Mapping[str, Any]) -> type[Settings]:
    task = values.get("task", "classification")
    if task not in SETTINGS_CLASSES:
        raise make_unknown_name_error("task", task, SETTINGS_CLASSES)
    return SETTINGS_CLASSES[task]


def _drop_other_tasks_settings(user: dict[str, Any], settings_class: type[Settings]) -> None:
    """Remove the settings that `settings_class` lacks. They may only have their defaults, as in a stored record."""
    fields = get_all_fields()
    for name in sorted(user.keys() - settings_class.model_fields.keys()):
        value = user.pop(name)
        if value != fields[name].default:
            task = settings_class.model_fields["task"].default
            raise InputError(f"`{name}={value!r}` does not apply to `task={task!r}`. Omit it.")
