"""A pool's capacity, apportioned over the shares."""

import math
from collections.abc import Mapping
from fractions import Fraction

# Three shares written 0.333333333333 are meant to fill the pool.
_TOLERANCE = Fraction(1, 10**9)


def apportion(capacity: int, shares: Mapping[str, Fraction]) -> dict[str, int]:
    """Hamilton's method: whole parts first, then a seat each for the largest remainders.

    Equal remainders are served by name. The seats never sum past `capacity`.
    """
    quotas = {org: share * capacity for org, share in shares.items()}
    seats = {org: math.floor(quota) for org, quota in quotas.items()}
    owned = min(capacity, math.floor(sum(quotas.values()) + _TOLERANCE * capacity))
    by_remainder = sorted(quotas, key=lambda org: (seats[org] - quotas[org], org))
    for org in by_remainder[: owned - sum(seats.values())]:
        seats[org] += 1
    return seats
