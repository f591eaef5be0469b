-- Holds requests until their group has a server, and counts them for the agent.

local wakeups, maps = require("wakeups"), require("maps")
local requeueing = require("requeueing")
local now_ms = wakeups.now_ms

-- When a client leaves, HAProxy drops its request's coroutine without running any cleanup. So a
-- held request is counted by a lease, which expires unless the request renews it when it wakes.
local queues, held, last_lease, last_id = {}, 0, 0, 0
local LEASE_MS, SWEEP_MS, KEEP_MS = 500, 250, 60000

-- The agent reads the counts from a map, because HAProxy 2.6 leaks memory at each admin command
-- that Lua serves.
local COUNTS = "held.map"
Map.new(COUNTS, Map._str)

local function queue_of(group)
    if not queues[group] then
        last_id = last_id + 1
        queues[group] = { group = group, id = last_id, leases = {}, count = 0, refused = 0 }
    end
    return queues[group]
end

local function publish(queue)
    queue.changed = now_ms()
    local counts = string.format("%d %d %d", queue.id, queue.count, queue.refused)
    core.set_map(COUNTS, queue.group, counts)
end

local function leave(queue, lease)
    if queue.leases[lease] then
        queue.leases[lease], queue.count, held = nil, queue.count - 1, held - 1
        publish(queue)
    end
end

local function renew(group, lease, wakes)
    local queue = queue_of(group)
    if not queue.leases[lease] then
        queue.count, held = queue.count + 1, held + 1
        publish(queue)
    end
    queue.leases[lease] = wakes + LEASE_MS
    return queue
end

local function count_refusal(group)
    local queue = queue_of(group)
    queue.refused = queue.refused + 1
    publish(queue)
end

core.register_task(function()
    while true do
        core.msleep(next(queues) and SWEEP_MS or 4 * SWEEP_MS)
        local now = now_ms()
        for group, queue in pairs(queues) do
            for lease, expires in pairs(queue.leases) do
                if expires < now then leave(queue, lease) end
            end
            if queue.count == 0 and queue.changed + KEEP_MS < now then
                queues[group] = nil
                core.del_map(COUNTS, group)
            end
        end
    end
end)

local function new_lease()
    last_lease = last_lease + 1
    return last_lease
end

local function is_crowded(entry)
    local count = queue_of(entry.group).count
    return count >= (tonumber(entry.max_queued) or math.huge) and count > 0
end

local function crowded(entry)
    return maps.refusal(entry, "8", "Too many requests are waiting.")
end

-- Returns the entry to go on with, or nil if this worker has been replaced meanwhile. A request
-- with `patience` is refused after that many milliseconds.
local function hold(txn, entry, text, patience)
    if entry.hold_ms == "0" then return entry end
    local group, began = entry.group, now_ms()
    local key, queue = maps.key_of(txn, entry), queue_of(group)
    if is_crowded(entry) then return crowded(entry) end
    local lease, now, limit = new_lease(), began, tonumber(entry.hold_ms)
    if renew(group, lease, now).count == 1 then core.log(core.notice, "holding") end
    while entry and limit and now - began < limit do
        local left = (patience or math.huge) - (now - began)
        if left <= 0 then
            -- The lease runs out by itself, so that the agent sees it and the app still wakes.
            txn:set_var("txn.held", now - began)
            return entry
        end
        local signal = left > wakeups.LONGEST_MS and wakeups.find(txn, held) or nil
        queue = renew(group, lease, signal and signal.ends or now)
        wakeups.sleep(signal, held, key, text or "")
        now = now_ms()
        local latest = maps.entries:lookup(key)
        if queue.checked ~= now then queue.checked, queue.replaced = now, maps.replaced(txn) end
        if queue.replaced then
            entry = nil
        elseif latest ~= text or entry.all_down then
            text = latest
            entry = requeueing.without_dead_backends(txn, maps.parse_or_refuse(latest, entry))
            limit = tonumber(entry.hold_ms)
        end
    end
    leave(queue, lease)
    txn:set_var("txn.held", now - began)
    -- If the request now has to queue in a backend, it keeps its place in the order of arrival.
    txn:set_priority_offset(began - now)
    return entry
end

-- HAProxy 3 does not notice when the HTTP/1 client of a held request leaves. It does notice while
-- a request waits for a server's reply, and it notices a cancelled HTTP/2 stream. So the request
-- takes a detour: it is sent to its own frontend again as HTTP/2, and is held there. That costs a
-- connection, so it is skipped when the proxy is half full. HAProxy 2.6 needs no detour, and on
-- one would present a truncated reply as complete.
local function needs_detour(txn, entry)
    if entry.hold_ms == "0" or not txn:get_var("proc.detours") then return false end
    if txn.f:fc_http_major() ~= 1 or txn.f:req_ver() ~= "1.1" then return false end
    if maps.stopping(txn) or txn.f:req_fhdr("upgrade") then return false end
    local info = core.get_info()
    return 2 * info.CurrConns < info.Maxconn
end

return {
    hold = hold, needs_detour = needs_detour, count_refusal = count_refusal,
    new_lease = new_lease, renew = renew, is_crowded = is_crowded, crowded = crowded,
    release = function(group, lease) leave(queue_of(group), lease) end,
}
