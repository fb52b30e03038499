from itertools import count

from lockstep.scheduler.return_policy import ReturnPolicy


class Sequence:
    def __init__(self):
        self.tokens = [1]


def steps_until_routed(policy):
    return next(steps for steps in count() if policy.is_routed(8) or steps > 10_000)


def test_small_steps_are_never_routed():
    assert [ReturnPolicy(8).is_routed(rows) for rows in (7, 8)] == [False, True]
    assert not ReturnPolicy(None).is_routed(10**6)


def test_the_pause_begins_at_the_next_token_and_doubles_until_the_overflows_end():
    policy, pauses = ReturnPolicy(8), []
    for quiet_steps in (0, 0, 0, 1000):
        assert all(policy.is_routed(8) for _ in range(quiet_steps))
        for sequence in (sequences := [Sequence(), Sequence()]):
            policy.overflowed(sequence)
        sequences[0].tokens.append(2)
        assert not any(policy.is_routed(8) for _ in range(100))
        policy.forget(sequences[1])
        pauses.append(steps_until_routed(policy))
    assert pauses == [16, 32, 64, 16]
