"""Which canary profile a session falls to, by its id alone, so that every worker and every replay agrees."""

import hashlib
from collections.abc import Mapping

from ctxstream.streams.config.service import Profile

_ROUNDING = 1e-9


def canary_of(session_id: str, profiles: Mapping[str, Profile]) -> str | None:
    """Each profile draws by itself from those left, so raising a share sends no session back to the default."""
    left = 1.0
    for name, share in sorted((name, profile.share) for name, profile in profiles.items() if profile.share):
        drawn = int.from_bytes(hashlib.sha256(f"{name}\0{session_id}".encode()).digest()[:8]) / 2**64
        if drawn * left < share:
            return name
        left -= share
    return None


def share_problems(profiles: Mapping[str, Profile]) -> list[str]:
    """What is wrong with the shares taken together."""
    total = sum(profile.share for profile in profiles.values())
    return [f"profiles: their shares add up to {total:g}, which is more than 1"] if total > 1 + _ROUNDING else []
