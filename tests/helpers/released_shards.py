"""Compares a released shard with the digests that its release recorded."""

import hashlib

from gsvln.shared.files import read_json
from gsvln.shared.records import TIERS, Objects
from gsvln.shared.records.tokens import Views2d
from gsvln.shared.store import Shard


def assert_released_arrays(maps):
    """Assert that house0's shard in `maps` decodes to the arrays in the expected.json beside it."""
    expected = read_json(maps / "expected.json")
    with Shard(maps / "house0.h5") as shard:
        shard.verify_checksums()
        assert shard.tiers == [tier for tier in TIERS if tier in expected["arrays"]]
        assert shard.hash_records([Views2d, Objects]) == expected["digest"]
        for tier, digests in expected["arrays"].items():
            records = [shard.read_record(TIERS[tier], viewpoint) for viewpoint in shard.viewpoints]
            for name, digest in digests.items():
                content = b"".join(getattr(record, name).tobytes() for record in records)
                assert hashlib.sha256(content).hexdigest()[:16] == digest, f"{tier}/{name}"
