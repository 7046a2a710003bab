"""`narrow` follows all passes at once. It must choose as if it ran each again for every value."""

import random

from jaxcau.interpreters.plan.condensing import Condensed, Unit
from jaxcau.interpreters.plan.narrow import keeping_what_is_narrow

WIDE, LEAST_WORK, LEAST_SAVING = 100, 500, 10


def members(bits):
    return {bit for bit in range(bits.bit_length()) if bits >> bit & 1}


def random_problem(rng):
    units = []
    for _ in range(rng.randint(1, 14)):
        count, outputs = len(units), rng.choice([1, 1, 1, 2, 3])
        inputs = sum(1 << bit for bit in rng.sample(range(count), min(count, rng.randint(0, 3))))
        units += [Unit(rng.choice([1, 10, 100]), 0, inputs, (2**outputs - 1) << count)] * outputs

    def some(share):
        return sum(1 << bit for bit in range(len(units)) if rng.random() < share)

    sizes, passes = [rng.choice([1, 1, WIDE]) for _ in units], range(rng.randint(1, 6))
    goals, given = ([some(share) for _ in passes] for share in (0.2, 0.08))
    return Condensed([], units, sizes, [WIDE] * len(units), some(0.9), [], goals, given, [])


def run_each_pass(problem, kept):
    """For each pass, the units that it runs."""
    runs = []
    for p, (goals, given) in enumerate(zip(problem.goals, problem.given, strict=True)):
        at_hand, run = kept[p] | members(given), set()
        missing = (members(goals) | kept[p + 1]) - at_hand
        while missing:
            if (unit := problem.units[missing.pop()]) not in run:
                run.add(unit)
                missing |= members(unit.inputs) - at_hand
        runs.append(run)
    return runs


def work_of(runs):
    return sum(unit.work for run in runs for unit in run)


def one_value_at_a_time(problem):
    kept = [set() for _ in range(len(problem.goals) + 1)]
    for bit in sorted(members(problem.storable), reverse=True):
        runs = run_each_pass(problem, kept)
        passes = [p for p, run in enumerate(runs) if problem.units[bit] in run]
        if passes and problem.sizes[bit] < WIDE:
            more = [k | {bit} if passes[0] < p <= passes[-1] else k for p, k in enumerate(kept)]
            if work_of(runs) - work_of(run_each_pass(problem, more)) > LEAST_SAVING:
                kept = more
    return kept


def test_it_stores_the_same_values_for_the_same_work():
    rng, storing = random.Random(0), 0
    for _ in range(500):
        problem = random_problem(rng)
        ours = list(map(members, keeping_what_is_narrow(problem, LEAST_WORK)))
        expected = one_value_at_a_time(problem)
        assert set.union(*ours) == set.union(*expected)
        # The reference does not free a value once only the others of its unit are needed.
        assert all(own <= other for own, other in zip(ours, expected, strict=True))
        assert run_each_pass(problem, ours) == run_each_pass(problem, expected)
        storing += any(ours)
    assert storing > 100
