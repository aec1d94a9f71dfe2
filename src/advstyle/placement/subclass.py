"""Override methods at run time, for one module or for a class of another library.

For one module, its class is replaced by a generated subclass, as in `torch.nn.utils.parametrize`. Unlike a function
that is assigned to the instance, the subclass survives copying and pickling, and creates no reference cycle.

Pickles refer to `new_instance`, and to every `Extension` by its import path.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

#: Method overrides, by name.
Methods = dict[str, Callable[..., Any]]
#: Maps a base class to its overrides. It must be a module-level function, so that it can be pickled.
Extension = Callable[[Any], Methods]
_EXTENSIONS_ATTRIBUTE = "_advstyle_extensions"
_WRAPPER_ATTRIBUTE = "_advstyle_wrapper"


def extend_module(module: nn.Module, extension: Extension) -> None:
    """Apply the overrides of `extension` to `module`, unless they are already applied."""
    base, extensions = _get_base_and_extensions(module)
    if extension not in extensions:
        module.__class__ = _create_subclass(base, (*extensions, extension))


def remove_extension(module: nn.Module, extension: Extension) -> None:
    """Undo `extend`. This has no effect if another library has since replaced the class of `module`."""
    base, extensions = _get_base_and_extensions(module)
    if extension in extensions:
        remaining_extensions = tuple(other for other in extensions if other is not extension)
        module.__class__ = _create_subclass(base, remaining_extensions)


def new_instance(base: Any, *extensions: Extension) -> nn.Module:
    """Create an uninitialized extended module during unpickling. A generated class has no import path."""
    return object.__new__(_create_subclass(base, extensions))


def wrap_method(cls: Any, method_name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method for all instances of `cls`, at most once. Use it only if the instance is not reachable.

    Args:
        cls: The class.
        method_name: The method to replace.
        wrapper: Called as `wrapper(original_method, self, *args, **kwargs)`.
    """
    original_method = getattr(cls, method_name)
    if getattr(original_method, _WRAPPER_ATTRIBUTE, None) is wrapper:
        return

    @functools.wraps(original_method)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original_method, *args, **kwargs)

    setattr(call_wrapper, _WRAPPER_ATTRIBUTE, wrapper)
    setattr(cls, method_name, call_wrapper)


def _get_base_and_extensions(module: nn.Module) -> tuple[Any, tuple[Extension, ...]]:
    return vars(type(module)).get(_EXTENSIONS_ATTRIBUTE, (type(module), ()))


@functools.cache
def _create_subclass(base: Any, extensions: tuple[Extension, ...]) -> Any:
    if not extensions:
        return base

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_instance, (base, *extensions), self.__getstate__()

    parent_class = _create_subclass(base, extensions[:-1])
    namespace = {
        # Libraries such as transformers identify a model by these attributes.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        **extensions[-1](parent_class),
        "__reduce_ex__": __reduce_ex__,
        _EXTENSIONS_ATTRIBUTE: (base, extensions),
    }
    return type(base)(base.__name__, (parent_class,), namespace)
