"""Digests of content, and fingerprints of the settings and inputs that decide an output."""

import hashlib
import json
from typing import Any

import numpy as np
import xxhash


def canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def fingerprint(value: Any) -> str:
    """Sixteen hex digits that identify any JSON value."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:16]


def digest_bytes(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def digest_field(field: np.ndarray) -> str:
    """A digest of the float32 values, fast enough to check on every read."""
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(field, dtype=np.float32).data)
