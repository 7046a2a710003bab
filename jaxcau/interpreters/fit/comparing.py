"""Which of two plans for a graph is better, and when a plan is good enough to end the search.

Work comes first, counted in products, since that is what the promises to the user are about. Time
breaks ties, and overrules work only by a wide margin.
"""

import dataclasses

from jaxcau.interpreters.graph.costs import Work
from jaxcau.interpreters.plan.plans import Plan
from jaxcau.interpreters.plan.speed import Machine

# A plan with the products of the whole function ends the search, if it is at most this much slower.
_SLOWDOWN_OF_A_GOOD_PLAN = 1.5
# Less work wins, unless it takes this many times as long. Inside a chunk it wins less often, or
# the chunk would only be cut into the thin ones that it was to replace.
_MOST_SLOWDOWN_FOR_LESS_WORK, _MOST_SLOWDOWN_IN_A_CHUNK = 3, 1.25
# A plan with this much of the least work leaves nothing to gain by recomputing along a chain.
_NEAR = 1.1


@dataclasses.dataclass(frozen=True)
class Judge:
    least: Work
    """That of the graph as it is."""
    machine: Machine
    is_in_a_chunk: bool

    def better(self, old: Plan | None, new: Plan) -> Plan:
        if old is None:
            return new
        slowdown = new.time(self.machine) / max(old.time(self.machine), 1)
        most = _MOST_SLOWDOWN_IN_A_CHUNK if self.is_in_a_chunk else _MOST_SLOWDOWN_FOR_LESS_WORK
        if has_more_products(old.work, new.work):
            return new if slowdown <= most else old
        if has_more_products(new.work, old.work):
            return new if slowdown * most < 1 else old
        return new if slowdown < 0.9 else old

    def is_good(self, plan: Plan, is_named: bool) -> bool:
        """Along an axis that the user named, a plan is good at any speed."""
        is_fast = plan.time(self.machine) <= _SLOWDOWN_OF_A_GOOD_PLAN * self.machine.time_of(
            self.least
        )
        return not has_more_products(plan.work, self.least) and (is_fast or is_named)

    def is_near_the_least(self, plan: Plan) -> bool:
        if self.least.products:
            return plan.work.products <= _NEAR * self.least.products
        return plan.work.total <= _NEAR * self.least.total

    def is_beyond(self, plan: Plan, work: Work) -> bool:
        """Whether no plan with at least this `work` could be better."""
        return self.machine.time_of(work) > plan.time(self.machine) and not has_more_products(
            plan.work, work
        )

    def with_luck(self, work: float) -> float:
        """A plan with less memory can have less work by luck, but not once it has this much."""
        return min(1.25 * work, 1.03 * work + max(work - self.least.total, 0) / 2)


def has_more_products(first: Work, second: Work) -> bool:
    """By more than the rounding of their sums."""
    return first.products > (1 + 1e-6) * second.products
