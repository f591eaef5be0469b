"""What the controller is told about one replica."""

from towpath.agent.replicas.monitor import Monitor
from towpath.agent.replicas.saved import SavedReplica
from towpath.wire.report import ReplicaReport


def describe(
    saved: SavedReplica, monitor: Monitor | None, taken_port: int | None, waiting_for: str | None
) -> ReplicaReport:
    return ReplicaReport(
        app=saved.order.app,
        revision=saved.order.revision,
        phase=saved.phase,
        ports=saved.order.ports,
        gpus=saved.order.gpus,
        gpu_share=saved.order.run.gpu_share,
        gpu_memory=saved.order.run.gpu_memory,
        cpus=saved.order.run.cpus,
        memory=saved.order.run.memory,
        guarded=saved.order.guarded,
        exposed=bool(monitor and monitor.exposed),
        pid=saved.process.pid if saved.process else None,
        restarts=saved.restarts,
        failures=saved.failures,
        failure=saved.failure,
        taken_port=taken_port if saved.phase == "port_taken" else None,
        waiting_for=waiting_for,
        info=saved.info,
        info_error=monitor.info_error if monitor else None,
        failed_check=monitor.failed_check if monitor else None,
        misconfigured=bool(monitor and monitor.misconfigured),
        warming_up=monitor is not None and monitor.warming_up,
        started_at=saved.started_at,
        outcome=saved.outcome,
        unknowable=saved.unknowable,
    )


def worth_saving(report: ReplicaReport) -> object:
    """The report without what changes too often to be worth a write, or is not saved at all."""
    unsaved = dict.fromkeys(
        ("info_error", "failed_check", "misconfigured", "warming_up", "waiting_for"), True
    )
    return report.model_dump(exclude={"info": {"stats": True}, **unsaved})
