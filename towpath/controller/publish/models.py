"""Each model of the one endpoint, and where it is loaded."""

from typing import Literal

from towpath.controller.publish.status import status
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.keys import ModelStatus

_Unloaded = Literal["WAITING", "ASLEEP", "IDLE", "STOPPED", "FAILED"]


def models(state: ClusterState, *, with_output: bool) -> list[ModelStatus]:
    found, names = [], state.apps_with_models()
    for name, app in status(state, names, with_output=with_output).apps.items() if names else ():
        spec, replicas = state.apps[name].spec, app.replicas.values()
        loaded = spec.targets or sorted(each.node for each in replicas if each.state == "RUNNING")
        loaded = [spec.provider.url] if spec.provider else loaded
        asleep = sorted(each.node for each in replicas if each.state == "SLEEPING")
        unloaded: _Unloaded = "WAITING" if app.desired else "ASLEEP" if asleep else "IDLE"
        if app.state in ("FAILED", "STOPPED"):
            loaded, unloaded = [], app.state
        found += [
            ModelStatus(
                model=model,
                app=name,
                state="LOADED" if loaded else unloaded,
                loaded=loaded,
                asleep=asleep,
                waiting=app.waiting,
                message=app.message,
            )
            for model in spec.models
        ]
    return sorted(found, key=lambda each: each.model)
