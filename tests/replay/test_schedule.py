"""How often a step that cannot be replayed pays for being observed."""

from ddpx.capture.recordings import Recordings


def test_a_step_that_does_something_unsupported_is_observed_ever_more_rarely():
    group, observed = Recordings().group("the step"), []
    for call in range(1, 2001):
        if group.should_observe():
            observed.append(call)
            group.backoff.end_round()
    assert observed == [1, 2, 3, 4, 5, 6, 23, 88, 345, 1370]
