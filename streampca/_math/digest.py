"""Fingerprints that stay the same across releases, unlike Dask's tokens, so may be stored."""

import hashlib
import json
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """Hash JSON values and numeric arrays."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
            return [value.dtype.str, value.shape, hashlib.sha256(value.ravel().data).hexdigest()]
        return str(value)

    return hashlib.sha256(json.dumps(parts, default=plain).encode()).hexdigest()[:32]
