-- How a request from the gateway waits; QUEUE_HEADER in wire/endpoint.py has the terms.
--
-- HAProxy's queues have one timeout for all. So a request that has a fallback to go to waits here
-- for a free slot, in the same order, and enters its backend only when it need not queue there.

local holding, maps = require("holding"), require("maps")
local now_ms = require("wakeups").now_ms

local NEAR_FRONT, NEAR_MS, FAR_MS, GONE_MS = 8, 5, 50, 500
local lines = {}

local function terms(txn)
    local text = txn:get_var("txn.queue")
    if not text then return nil end
    local class, offset, limit = text:match("^(%S+) (%S+) (%S+)$")
    local now = now_ms()
    local waiter = { class = tonumber(class), offset = tonumber(offset), began = now }
    if limit ~= "-1" then
        txn:set_var("txn.is_patient", true)
        waiter.limit = tonumber(limit) - (now - (tonumber(txn:get_var("txn.requeued") or now)))
    end
    return waiter
end

local function is_before(one, other)
    if one.class ~= other.class then return one.class < other.class end
    return one.began + one.offset < other.began + other.offset
end

local function join(line, waiter)
    local place = #line + 1
    while place > 1 and is_before(waiter, line[place - 1]) do place = place - 1 end
    table.insert(line, place, waiter)
end

-- A request whose client has left is dropped without any cleanup, and so stops looking.
local function place_in(line, waiter, now)
    waiter.looked = now
    for place = math.min(#line, NEAR_FRONT), 1, -1 do
        if line[place].looked + GONE_MS < now then table.remove(line, place).listed = false end
    end
    if not waiter.listed then join(line, waiter) end
    waiter.listed = true
    for place = 1, NEAR_FRONT do
        if line[place] == waiter then return place end
    end
end

local function leave(line, waiter)
    for place, each in ipairs(line) do
        if each == waiter then return table.remove(line, place) end
    end
end

local function is_full(txn, entry)
    return txn.f:be_conn_free(entry.backend) == 0 or txn.f:queue(entry.backend) > 0
end

local function must_wait(txn, entry, waiter)
    if not (waiter and waiter.limit) or entry.reason then return false end
    return lines[entry.backend] or is_full(txn, entry)
end

-- Returns the entry to go on with, which is a refusal if no slot came free in time.
local function await_slot(txn, entry, waiter)
    local group, backend, lease = entry.group, entry.backend, holding.new_lease()
    if holding.is_crowded(entry) then return holding.crowded(entry) end
    lines[backend] = lines[backend] or {}
    local line, result = lines[backend], nil
    while not result do
        local now = now_ms()
        local place = place_in(line, waiter, now)
        holding.renew(group, lease, now)
        if (place == 1 and not is_full(txn, entry)) or maps.replaced(txn) then
            result = entry
        elseif now - waiter.began >= waiter.limit then
            result = maps.refusal(entry, "8", "No replica could take the request in time.")
        else
            core.msleep(place and NEAR_MS or FAR_MS)
        end
    end
    holding.release(group, lease)
    leave(line, waiter)
    if #line == 0 and lines[backend] == line then lines[backend] = nil end
    txn:set_var("txn.held", now_ms() - waiter.began)
    return result
end

return { terms = terms, must_wait = must_wait, await_slot = await_slot }
