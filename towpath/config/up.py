"""The settings of `towpath up`: those of both daemons, with defaults for one machine."""

from typing import Any

from pydantic import Field

from towpath.config.names import Name
from towpath.config.settings import AgentSettings, ControllerSettings, LogLevel
from towpath.config.units import Duration, Port


def _default(name: str, value: object) -> Any:
    field = (ControllerSettings.model_fields | AgentSettings.model_fields)[name]
    return Field(value, description=field.description)


class UpSettings(ControllerSettings, AgentSettings):
    # The name is fixed, because a laptop's or a container's host name may change between runs.
    node: Name = _default("node", "local")
    head: bool = _default("head", True)
    agent_port: Port = _default("agent_port", 0)
    peer_port: Port = _default("peer_port", 0)
    # One machine has no load balancer in front that would need time to notice a drain.
    min_drain_period: Duration = _default("min_drain_period", 0)
    log_level: LogLevel = _default("log_level", "warning")

    def for_controller(self) -> ControllerSettings:
        return ControllerSettings.model_construct(**self._of(ControllerSettings))

    def for_agent(self, url: str, token: str) -> AgentSettings:
        agent = AgentSettings.model_construct(**self._of(AgentSettings))
        return agent.model_copy(update={"controller": [url], "token": token})

    def _of(self, model: type[ControllerSettings | AgentSettings]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in model.model_fields}
