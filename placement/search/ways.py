"""The choice between `replicate` and `shard`, for a plan that says `parallel: auto`."""

from __future__ import annotations

import attrs

from placement.search.fit import Fit
from placement.search.search import RAM_FOR_SPEED, Search


@attrs.frozen
class EitherWay:
    """A search under each way, which answers as one `Search` does. Their prices are the same."""

    replicated: Search
    sharded: Search

    def best(self) -> Fit:
        """At the lowest price at which either fits, or else the attempt that came nearest."""
        prices = zip(self.replicated.levers.costly, self.sharded.levers.costly, strict=True)
        for of_replicated, of_sharded in prices:
            found = self.replicated.best_with(of_replicated)
            if found and (found.result["host_budget"] or not found.upload_bytes):
                return found
            other = self.sharded.best_with(of_sharded)
            if other and (found is None or _needs_much_more_ram(found, other)):
                return other
            if found:
                return found
        return min(self.replicated.nearest(), self.sharded.nearest(), key=self.sharded.distance)

    def can_fit(self) -> bool:
        return self.sharded.can_fit() or self.replicated.can_fit()

    def quantized(self, found: Fit) -> Fit | None:
        search = self.sharded if found.result["parallel"] == "shard" else self.replicated
        return search.quantized(found)


def _needs_much_more_ram(replicated: Fit, sharded: Fit) -> bool:
    """Each replica has its own copy of what learns. Only a budget says that there is such RAM."""
    is_unbounded = replicated.result["host_budget"] is None
    return is_unbounded and replicated.needs[1] > max(RAM_FOR_SPEED, 1.5 * sharded.needs[1])
