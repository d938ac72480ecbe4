"""Choosing a few cases in which every two features that can be combined are combined."""

import itertools
from typing import NamedTuple


class Feature(NamedTuple):
    """The config keys of a feature, and what it goes with.

    `needs` is like "a|b, c": a case must have c, and a or b. `excludes` is like "d|e", and names
    options.
    """

    keys: dict
    needs: str = ""
    excludes: str = ""

    def fits(self, case):
        return all({*either.split("|")} & case for either in self.needs.split(", ") if either)


def pairs_in(case):
    return set(map(frozenset, itertools.combinations(case, 2)))


def clashes(options):
    return {frozenset((a, b)) for a in options for b in options[a].excludes.split("|")}


def fitting(base, options):
    return {name for name, option in options.items() if option.fits(base)}


def possible_pairs(kinds, options):
    """The pairs that can meet in a case, which has one feature of each of the `kinds`."""
    features = {name: each for kind in kinds for name, each in kind.items()}
    bases = map(set, itertools.product(*kinds))
    valid = [base for base in bases if all(features[name].fits(base) for name in base)]
    return set().union(*(pairs_in(x | fitting(x, options)) for x in valid)) - clashes(options)


def with_options(bases, options):
    """Add options to the `bases`, until every pair that some base has room for is in one."""
    forbidden, room = clashes(options), [base | fitting(base, options) for base in bases]
    cases = [set(base) for base in bases]
    left = set().union(*map(pairs_in, room)) - forbidden - set().union(*map(pairs_in, cases))
    # A pair with few places goes first, since others may be covered along with it.
    for pair in sorted(left, key=lambda x: (sum(x <= each for each in room), sorted(x))):
        hosts = [
            case
            for case, most in zip(cases, room, strict=True)
            if pair in left and pair <= most and not pairs_in(case | pair) & forbidden
        ]
        if hosts:
            best = max(hosts, key=lambda case: len(pairs_in(case | pair) & left))
            best |= pair
            left -= pairs_in(best)
    return cases


def with_each_feature(cases):
    """A few of the `cases`, in which each feature appears at least once."""
    left, chosen = set().union(*cases), []
    while left:
        chosen.append(max(cases, key=lambda case: len(case & left)))
        left -= chosen[-1]
    return chosen
