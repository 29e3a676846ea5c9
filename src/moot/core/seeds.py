"""Seeds for the samples of one request or vote."""

import hashlib
import secrets


def child_seed(seed: int, index: int) -> int:
    """A 63-bit seed for child `index`. It is a hash, so neighbouring seeds share no children."""
    digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def random_seed() -> int:
    return secrets.randbits(63)
