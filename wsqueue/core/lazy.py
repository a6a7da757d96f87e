"""Names that a package imports when they are first used, so that a program loads only the parts that it needs."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def attributes(
    namespace: dict[str, Any], modules: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's ``__getattr__`` and ``__dir__``. ``modules`` says which module has, or is, each such name."""

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        module = importlib.import_module(modules[name])
        value = namespace[name] = module if modules[name].endswith(f".{name}") else getattr(module, name)
        return value

    return get, lambda: sorted({*namespace, *modules})
