"""Which controller an agent takes orders from."""

from dataclasses import dataclass


@dataclass
class Membership:
    cluster: str | None = None
    """The cluster that the node's state came from; none before it has first joined one."""
    term: int = 0
    """The highest leadership term that a controller of that cluster has sent."""
    moving_to: str | None = None
    """The value of `--cluster`, until a controller of that cluster answers, in any term."""

    @property
    def claim(self) -> str | None:
        """The cluster that the node's reports are meant for."""
        return self.moving_to or self.cluster

    def admit(self, cluster: str, term: int) -> str | None:
        """Follow this controller from now on, or say why not."""
        if self.claim not in (None, cluster):
            return (
                f"The controller belongs to cluster {cluster}, and this node to {self.claim}, so "
                "it keeps serving as it was; to move it, restart its agent with "
                f"--cluster {cluster}."
            )
        if self.moving_to is None and term < self.term:
            return (
                f"The controller leads in term {term}, and this node has seen term {self.term}; "
                f"if its store was restored, restart this agent once with --cluster {cluster}."
            )
        self.cluster, self.term, self.moving_to = cluster, term, None
        return None
