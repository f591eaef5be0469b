"""Operations about runs."""

import aiohttp
from aiohttp import web
from pydantic import ValidationError

from towpath.controller.api.bodies import NewRun
from towpath.controller.api.operations import Call, Operations, read
from towpath.controller.runs import jobs
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Outcome
from towpath.controller.state.refusals import Invalid, TryAgain
from towpath.controller.workloads import commands
from towpath.wire.api import Done
from towpath.wire.runs import POLL_S, Exchange, Exchanged, Run, Runs

operation = Operations()


@operation("GET /v1/runs", "reader", Runs, app="string")
async def list_runs(call: Call) -> web.Response:
    """The last runs, newest last."""
    app = call.request.query.get("app")

    def listing(state: ClusterState) -> Runs:
        runs = state.runs_of(commands.find(state, app).name) if app else state.runs.values()
        shown = (jobs.shown(state, run, to_admin=call.role == "admin") for run in runs)
        return Runs(runs=sorted(shown, key=lambda run: run.created_at))

    return await call.long_reply(listing)


@operation("POST /v1/apps/{name}/runs", "admin", Run, NewRun)
async def start_run(call: Call) -> Run:
    """Run a job, or a command in any app's setting."""
    new = await call.body(NewRun)

    def start(state: ClusterState) -> Outcome[Run]:
        run = yield from jobs.start(
            state, call.name, call.by, new.command, new.node, terminal=new.terminal
        )
        return jobs.shown(state, run, to_admin=True)

    return await call.leader.command(start)


@operation("GET /v1/runs/{name}", "reader", Run)
async def get_run(call: Call) -> Run:
    """One run."""
    admin = call.role == "admin"
    return await call.leader.read(
        lambda s: jobs.shown(s, jobs.find_run(s, call.name), to_admin=admin)
    )


@operation("DELETE /v1/runs/{name}", "admin", Done)
async def cancel_run(call: Call) -> Done:
    """End a run."""
    await call.leader.command(lambda state: jobs.cancel(state, call.name, call.by))
    return Done()


@operation("POST /v1/runs/{name}/exchange", "admin", Exchanged, Exchange)
async def exchange(call: Call) -> Exchanged:
    """Give a command input, or wait for its output. It ends when nobody has asked for 15 s."""
    try:
        asked = Exchange.model_validate_json(await read(call.request))
    except ValidationError as error:
        raise Invalid(f"The body is not valid: {error.errors()[0]['msg']}.") from None
    state = call.leader.state
    run = await call.leader.read(lambda state: jobs.find_run(state, call.name))
    if run.state != "RUNNING" or (node := state.nodes.get(run.node or "")) is None:
        return Exchanged(ended=run.state != "RUNNING")
    try:
        async with call.controller.session.post(
            f"http://{node.agent_address}/v1/runs/{run.id}",
            data=asked.model_dump_json(),
            headers={"Authorization": f"Bearer {state.cluster.keys.peer}"},
            timeout=aiohttp.ClientTimeout(total=2 * POLL_S),
            raise_for_status=True,
        ) as reply:
            return Exchanged.model_validate_json(await reply.read())
    except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
        raise TryAgain(f"Node {node.name} does not answer for this run; try again.") from error
