"""How often a step that cannot be replayed pays for being observed."""

from ddpx.backends.xla.capture.recordings import Recordings


def test_a_step_that_meets_an_obstacle_is_observed_ever_more_rarely():
    recordings, observed = Recordings(), []
    kind = recordings.kind("the step")
    for call in range(1, 2001):
        if recordings.should_observe(kind):
            observed.append(call)
            recordings.end_burst(kind)
    assert observed == [1, 2, 3, 4, 5, 6, 23, 88, 345, 1370]
