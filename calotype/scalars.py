"""What counts as an integer or a number, for options, arguments and attention rows alike."""

import math
import numbers
from typing import Any


def is_integer(value: Any) -> bool:
    """NumPy's integers count, and booleans do not."""
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def is_number(value: Any) -> bool:
    """Only finite ones count."""
    if is_integer(value):
        return True
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
