"""Keeping a base class's Lightning hooks at work when a subclass overrides them without calling ``super()``."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Hook = TypeVar("Hook", bound=Callable[..., Any])


def kept(hook: Hook, instead: Callable[..., Any] | None = None) -> Hook:
    """Mark a hook that must run, even if a subclass overrides it without calling ``super()``.

    Args:
        hook: Then runs after the override.
        instead: If given, runs in its place, and also gets the override's result.
    """

    @wraps(hook)
    def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
        vars(self).get("_awaited_hooks", set()).discard(hook.__name__)
        return hook(self, *args, **kwargs)

    def by_default(self: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        hook(self, *args, **kwargs)
        return result

    vars(noting)["after_override"] = instead or by_default
    return cast(Hook, noting)


def keep_hooks(subclass: type, base: type) -> None:
    """From ``__init_subclass__``: wrap the subclass's overrides of the base's kept hooks."""
    for name, hook in vars(base).items():
        override = getattr(subclass, name, None)
        if hasattr(hook, "after_override") and not hasattr(override, "after_override"):
            setattr(subclass, name, _wrapped(name, override, hook.after_override))


def _wrapped(name: str, override: Any, after: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(override)
    def both(self: Any, *args: Any, **kwargs: Any) -> Any:
        awaited = vars(self).setdefault("_awaited_hooks", set())
        awaited.add(name)
        result = override(self, *args, **kwargs)
        if name in awaited:
            awaited.remove(name)
            result = after(self, result, *args, **kwargs)
        return result

    vars(both)["after_override"] = after
    return both
