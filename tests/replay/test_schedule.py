"""How often a step that cannot be replayed pays for being observed."""

import random

from ddpx.capture.recordings import Recordings


def test_a_step_that_does_something_unsupported_is_observed_ever_more_rarely():
    group, observed = (recordings := Recordings()).group("the step"), []
    for call in range(1, 2001):
        if recordings.should_observe(group):
            observed.append(call)
            group.note_unsupported("it prints")
    assert observed == [1, 2, 131, 260, 517, 1542]


def test_shapes_that_seldom_come_back_are_observed_ever_more_rarely():
    recordings, chance = Recordings(), random.Random(0)
    observed = [recordings.should_observe(recordings.group(chance.randrange(200))) for _ in range(5120)]
    assert 24 <= sum(observed) <= 24 + 5120 // 256
