"""Finding the framework object on whose behalf a method is being called.

Lightning and Accelerate pass a loader nothing that identifies them, so the call stack is the only
way to tell. Neither is imported.
"""

import inspect
from typing import Any


def find_caller(*modules: str) -> Any:
    """The `self` of the nearest calling method in a module whose name ends so, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").endswith(modules) and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None
