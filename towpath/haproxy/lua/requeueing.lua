-- Sends a request that is stuck in an app's backend through the proxy again.
--
-- HAProxy cannot move a request out of a backend except by giving it to a server. So each backend
-- has two extra servers, which lead to the peer frontend of the current worker:
--
--   _requeue   is the backup server. It gets requests while no target is up. They are then held.
--   _handover  has no weight until a reload replaces this worker. It then takes the whole queue,
--              which would otherwise wait for this worker's servers and never see a new replica.

local maps, wakeups = require("maps"), require("wakeups")

local POLL_MS, RETRY_MS = 200, 10
-- The time of arrival that marks another node's request for a guarded replica that has refused it.
local UNREACHED, UNREACHED_PAUSE_MS = "0", 400

-- The request has lost its x-towpath- headers, so the PROXY header carries their values. They
-- become headers again, as if another proxy had sent the request, and survive any further hop.
-- The arguments are the names of the headers.
core.register_action("readmit", { "http-req" }, function(txn, group, key, model, requeued, hops)
    local its_group, its_model, arrived = txn.f:fc_pp_unique_id():match("(.*)|(.*)|(.*)")
    if arrived == UNREACHED then
        -- The pause keeps two nodes with dead replicas from passing it to and fro at full speed.
        if txn.f:req_fhdr_cnt(hops) > 1 then core.msleep(UNREACHED_PAUSE_MS) end
        txn.http:req_add_header(hops, "towpath")
        arrived = ""
    end
    txn.http:req_set_header(group, its_group)
    txn.http:req_set_header(key, maps.state:lookup("key"))
    if its_model ~= "" then txn.http:req_set_header(model, its_model) end
    txn.http:req_set_header(requeued, arrived ~= "" and arrived or wakeups.now_ms())
end, 5)

-- Ends a gRPC call before HAProxy can retry it; see grpc_retries.py.
core.register_action("fail_call", { "tcp-res" }, function(txn)
    local reply = txn:reply({ status = 502 })
    reply:add_header("grpc-status", "14")
    reply:add_header("grpc-message", "The replica sent no valid answer.")
    txn:done(reply)
end)

local function is_down(backend)
    local proxy = core.backends[backend]
    return not proxy or proxy:get_stats().act == 0
end

-- The route entry for a requeued request. It leaves out backends in which no target is up, and
-- holds the request if none is left. Any other request keeps its entry.
local function without_dead_backends(txn, entry)
    if not txn:get_var("txn.requeued") or entry.reason then return entry end
    if entry.canary and is_down(entry.canary) then
        entry.canary = nil
    elseif entry.canary and is_down(entry.backend) then
        entry.backend, entry.canary = entry.canary, nil
    end
    local backend = maps.backend_for_model(txn, entry, entry.backend) or entry.backend
    if not is_down(backend) then return entry end
    local refusal = maps.refusal(entry, "14", "No replica accepts connections.")
    refusal.hold_ms, refusal.max_queued = entry.down_hold_ms, entry.max_queued
    refusal.all_down = true
    return refusal
end

local function hand_over(backend)
    local server = backend.servers._handover
    server:set_weight("1")
    -- Setting maxconn makes a server take from the queue, but only a few hundred at a time.
    while backend:get_stats().qcur > 0 do
        server:set_maxconn("1000000")
        core.msleep(RETRY_MS)
    end
end

core.register_task(function()
    while core.get_info().Stopping == 0 do core.msleep(POLL_MS) end
    if maps.state:lookup("last") then return end
    for name, backend in pairs(core.backends) do
        -- The successor does not know an app that has been removed, so its queue is served here.
        local group = maps.owners:lookup(name)
        if group and maps.entries:lookup(group) and backend.servers._handover then
            hand_over(backend)
        end
    end
end)

return { without_dead_backends = without_dead_backends }
