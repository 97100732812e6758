"""A policy as plain data, independent of any library's classes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class SavedPolicy(NamedTuple):
    description: Mapping[str, Any]
    """JSON that says which network the arrays fill."""
    arrays: Mapping[str, np.ndarray]
