"""The ways in which a replica leaves its app's count. `state/lifecycle.py` has the states."""

from towpath.controller.state import lifecycle
from towpath.controller.state.effects import AddEvent, Drop, Effects
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, Dismissal, ReplicaRecord

_MAY_HAVE_REQUESTS = {*lifecycle.READY, Life.UNREADY, Life.DISMISSED, Life.DRAINING_TO_SLEEP}


def retire(app: AppRecord, replica: ReplicaRecord, reason: str) -> Effects:
    """Stop a replica, unless it waits to be woken. That one simply sleeps on."""
    if replica.state is Life.QUEUED_TO_WAKE:
        yield from (replica.become(Life.ASLEEP), AddEvent("release room", reason, replica))
    else:
        yield from stop(app, replica, reason)


def stop(app: AppRecord | None, replica: ReplicaRecord, reason: str) -> Effects:
    """Begin to end a replica: by a drain if a proxy may still use it, and otherwise at once."""
    if replica.state is Life.QUEUED:
        yield from (Drop(replica), AddEvent("release room", reason, replica))
    elif replica.state in _MAY_HAVE_REQUESTS:
        timeout_s = app.spec.drain_timeout if app else replica.drain_timeout_s
        yield replica.become(Life.DRAINING, drain_timeout_s=timeout_s)
        yield AddEvent("drain replica", reason, replica)
    else:
        (stopping,) = lifecycle.TRANSITIONS[replica.state] & lifecycle.STOPPING
        yield from (replica.become(stopping), AddEvent("stop replica", reason, replica))


def dismiss(
    app: AppRecord, replica: ReplicaRecord, why: Dismissal, reason: str, *, sleep: bool = False
) -> Effects:
    """Begin to stop a replica, or to put it to sleep, without cutting any of its requests."""
    if replica.state not in _MAY_HAVE_REQUESTS:
        yield from stop(app, replica, reason)
        return
    yield replica.become(
        Life.DRAINING_TO_SLEEP if sleep else Life.DISMISSED,
        dismissed=replica.dismissed or why,
        drain_timeout_s=app.spec.drain_timeout,
    )
    yield AddEvent("drain replica", reason, replica)
