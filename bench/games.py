"""Exact best responses in two small games, by walking the whole tree.

The rules are written out here, so a fault in jaxrl's adapter cannot hide itself. Observations are
laid out as Pgx lays them out, and tests/games/test_libraries.py holds the two together.
"""

import functools
import itertools

import jax
import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
BET, PASS = 0, 1
DRAWS = 200_000  # from which a sampled policy's probabilities are read


def board_observation(board, side):
    """`board` has 0 or 1 for the side that holds each cell, or None."""
    cells = np.array([-1 if cell is None else cell for cell in board]).reshape(3, 3)
    planes = np.stack([cells == side, cells == 1 - side], -1)
    return {"observation": planes, "action_mask": cells.ravel() < 0}


def worst_tic_tac_toe(policies):
    """The return of each side's greedy policy against an opponent who knows it: 0 or -1 at best."""

    @functools.cache
    def value(board, side):
        for a, b, c in LINES:
            if board[a] is not None and board[a] == board[b] == board[c]:
                return 1 if board[a] == side else -1
        free = [cell for cell in range(9) if board[cell] is None]
        mover = (9 - len(free)) % 2
        if free and mover == side:
            free = [int(policies[side](board_observation(board, side))[0])]
        after = (value((*board[:cell], mover, *board[cell + 1 :]), side) for cell in free)
        return min(after, default=0)

    return [value((None,) * 9, side) for side in (0, 1)]


def kuhn_observation(card, history):
    """What the player to move sees: its card, its own chips and the other's."""
    faces_bet = BET in history
    planes = np.array([*np.eye(3)[card], 1, 0, not faces_bet, faces_bet], bool)
    return {"observation": planes, "action_mask": np.ones(2, bool)}


def kuhn_payoff(cards, history):
    """The first player's winnings, or None if the hand goes on."""
    showdown = 1 if cards[0] > cards[1] else -1
    ends = {(PASS, PASS): showdown, (BET, PASS): 1, (PASS, BET, PASS): -1}
    return (ends | dict.fromkeys([(BET, BET), (PASS, BET, BET)], 2 * showdown)).get(history)


KUHN_TURNS = [(), (PASS,), (BET,), (PASS, BET)]


def kuhn_exploitability(chance_to_bet):
    """What a best response wins per hand, as the mean over both seats.

    `chance_to_bet` has an entry for each card and each of `KUHN_TURNS`.
    """

    def value(cards, history, bets):
        if (paid := kuhn_payoff(cards, history)) is not None:
            return paid
        p = bets[cards[len(history) % 2], history]
        return sum(q * value(cards, (*history, a), bets) for a, q in ((BET, p), (PASS, 1 - p)))

    def best(seat):
        own = [key for key in chance_to_bet if len(key[1]) % 2 == seat]
        plans = (dict(zip(own, x, strict=True)) for x in itertools.product((0, 1), repeat=len(own)))
        deals = list(itertools.permutations(range(3), 2))
        return max(
            (1 - 2 * seat) * np.mean([value(cards, (), chance_to_bet | plan) for cards in deals])
            for plan in plans
        )

    return (best(0) + best(1)) / 2


def kuhn_strategy(policies):
    """The chance to bet of each seat's sampled policy, to within about 0.001."""

    def chance(card, history):
        obs = jax.tree.map(lambda x: np.tile(x, (DRAWS, 1)), kuhn_observation(card, history))
        return np.mean(policies[len(history) % 2](obs, key=jax.random.key(0))[0] == BET)

    return {(card, history): chance(card, history) for card in range(3) for history in KUHN_TURNS}
