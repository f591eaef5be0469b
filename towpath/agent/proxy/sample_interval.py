"""How often the proxy is sampled: quickly while something waits on the answer, seldom at rest."""

from towpath.wire.proxy import Sample

QUICKEST_S = 0.02
WATCHFUL_S = 0.25
BUSY_S = 0.5


def sample_interval_s(
    sample: Sample, *, draining: bool, since_let_go_s: float, resting_s: float
) -> float:
    if sample.busy or sample.known:
        # Most requests end within moments of a change; a stream may take minutes.
        interval_s = min(max(QUICKEST_S, since_let_go_s / 2), BUSY_S)
    elif sample.active or sample.arrived or sample.groups:
        interval_s = BUSY_S
    else:
        interval_s = resting_s
    if draining:
        interval_s = min(interval_s, WATCHFUL_S)
    return min(interval_s, resting_s)
