"""What a restore keeps of the records that it replaces."""

from towpath.controller.serving.usage import with_reported
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import (
    AppRecord,
    CertificateRecord,
    ClusterRecord,
    CounterRecord,
    CredentialRecord,
    Record,
    RunRecord,
    TokenRecord,
    UsageRecord,
)


def with_later_keys_and_usage(state: ClusterState, backup: list[Record]) -> list[Record]:
    """A backup's records, less what would reopen the endpoint, revive a secret or lower totals."""
    state = with_reported(state)
    cluster = next(record for record in backup if isinstance(record, ClusterRecord))
    kept: list[Record] = [key for key in state.keys.values() if key.revoked_at is not None]
    backed_up = sum(record.row.requests for record in backup if isinstance(record, UsageRecord))
    counted = sum(record.row.requests for record in state.usage.values())
    if cluster.id == state.cluster.id and counted >= backed_up:
        backup = [each for each in backup if not isinstance(each, UsageRecord | CounterRecord)]
        kept += [*state.usage.values(), *state.counters.values()]
    kept += state.spent.values()
    backup = [_without_repeats(state, record) for record in backup]
    if cluster.authority is None:  # The backup is from before clusters had a CA.
        cluster = cluster.but(authority=state.cluster.authority)
    if cluster.id == state.cluster.id and cluster.authority == state.cluster.authority:
        revoked = cluster.revoked_nodes | state.cluster.revoked_nodes
        cluster = cluster.but(encryption=state.cluster.encryption, revoked_nodes=revoked)
        backup = [each for each in backup if not isinstance(each, CredentialRecord)]
        kept += state.credentials.values()
    if cluster.id == state.cluster.id:  # A revoked token leaves no record that could say so.
        backup = [each for each in backup if not isinstance(each, TokenRecord)]
        kept += state.tokens.values()
    backup = [_renewed(state, record) for record in backup]
    kept.append(cluster.but(keys_required=cluster.keys_required or state.cluster.keys_required))
    return list({record.path: record for record in [*backup, *kept]}.values())


def _renewed(state: ClusterState, record: Record) -> Record:
    if isinstance(record, CertificateRecord) and (present := state.certificates.get(record.host)):
        return present if present.ends_at > record.ends_at else record
    return record


def _without_repeats(state: ClusterState, record: Record) -> Record:
    """Whatever was to run when the backup was taken may have run since."""
    if isinstance(record, RunRecord):
        return record.but(may_start=False)
    if isinstance(record, AppRecord) and record.ticked_at:
        return record.but(ticked_at=state.wall)
    return record
