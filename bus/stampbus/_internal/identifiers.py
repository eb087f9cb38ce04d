"""Names and ids that stay the same from one process to the next."""

import hashlib
import os
import sys
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any


def get_qualified_name(definition: Any) -> str:
    """Return `module.QualName`. For `__main__`, use the module name under which a worker would import it."""
    module = definition.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        module = main.__spec__.name if main.__spec__ else _get_script_module(getattr(main, "__file__", module))
    return f"{module}.{definition.__qualname__}"


@cache
def _get_script_module(filename: str) -> str:
    """Return the module that STAMPBUS_APP names if it is this script, or else the script's name within its packages."""
    path = Path(filename).absolute().with_suffix("")
    app_module = os.environ.get("STAMPBUS_APP", "").partition(":")[0]
    if path.parts[-app_module.count(".") - 1 :] == tuple(app_module.split(".")):
        return app_module
    packages = takewhile(lambda directory: (directory / "__init__.py").is_file(), path.parents)
    return ".".join(reversed([path.name, *(package.name for package in packages)]))


def generate_id() -> str:
    return os.urandom(16).hex()


def find_subclasses(root: type) -> list[type]:
    """Return `root` and all its loaded subclasses, recursively."""
    classes = [root]
    for parent in classes:
        # dataclass(slots=True) creates a second class. The first has the same name, until it is garbage-collected.
        children: list[type] = type.__subclasses__(parent)
        classes.extend({(child.__module__, child.__qualname__): child for child in children}.values())
    return classes


def compute_digest(*parts: object) -> str:
    """Return a hash of `parts` in 32 hex digits, which every broker accepts in a name."""
    # A member of a StrEnum has another repr than the str that a worker decodes.
    parts = tuple([str.__str__(part) if isinstance(part, str) else part for part in parts])
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
