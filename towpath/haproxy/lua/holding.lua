-- Requests that wait for their group to have a server, and the count of them.

local bells, maps = require("bells"), require("maps")
local now_ms = bells.now_ms

-- HAProxy drops the coroutine of a request whose client has gone, without telling it. So each
-- held request has a ticket, which it renews on every wake and which otherwise lapses.
local rooms, held, last_ticket, last_room = {}, 0, 0, 0
local LAPSE_MS, SWEEP_MS, KEEP_MS = 500, 250, 60000

-- The agent reads the counts from a map, because 2.6 leaks memory at each command that Lua serves.
local COUNTS = "held.map"
Map.new(COUNTS, Map._str)

local function room_of(group)
    if not rooms[group] then
        last_room = last_room + 1
        rooms[group] = { group = group, id = last_room, tickets = {}, count = 0, refused = 0 }
    end
    return rooms[group]
end

local function publish(room)
    room.changed = now_ms()
    core.set_map(COUNTS, room.group, string.format("%d %d %d", room.id, room.count, room.refused))
end

local function leave(room, ticket)
    if room.tickets[ticket] then
        room.tickets[ticket], room.count, held = nil, room.count - 1, held - 1
        publish(room)
    end
end

local function renew(group, ticket, wakes)
    local room = room_of(group)
    if not room.tickets[ticket] then
        room.count, held = room.count + 1, held + 1
        publish(room)
    end
    room.tickets[ticket] = wakes + LAPSE_MS
    return room
end

local function count_refusal(group)
    local room = room_of(group)
    room.refused = room.refused + 1
    publish(room)
end

core.register_task(function()
    while true do
        core.msleep(next(rooms) and SWEEP_MS or 4 * SWEEP_MS)
        local now = now_ms()
        for group, room in pairs(rooms) do
            for ticket, lapses in pairs(room.tickets) do
                if lapses < now then leave(room, ticket) end
            end
            if room.count == 0 and room.changed + KEEP_MS < now then
                rooms[group] = nil
                core.del_map(COUNTS, group)
            end
        end
    end
end)

-- Returns the record to go on with, or nil if this worker has been replaced meanwhile.
local function hold(txn, record, text)
    if record.hold_ms == "0" then return record end
    local group, began = record.group, now_ms()
    local key, room = maps.key_of(txn, record), room_of(group)
    if room.count >= (tonumber(record.max_queued) or math.huge) and room.count > 0 then
        return maps.refusal(record, "8", "Too many requests are waiting.")
    end
    last_ticket = last_ticket + 1
    local ticket, now, limit = last_ticket, began, tonumber(record.hold_ms)
    if renew(group, ticket, now).count == 1 then core.log(core.notice, "holding") end
    while record and limit and now - began < limit do
        local bell = bells.find(txn, held)
        room = renew(group, ticket, bell and bell.ends or now)
        bells.sleep(bell, held, key, text or "")
        now = now_ms()
        local latest = maps.records:lookup(key)
        if room.checked ~= now then room.checked, room.replaced = now, maps.replaced(txn) end
        if room.replaced then
            record = nil
        elseif latest ~= text then
            text = latest
            record = maps.parse_or_refuse(latest, record)
            limit = tonumber(record.hold_ms)
        end
    end
    leave(room, ticket)
    -- If it has to queue next, its place is the one that it had on arrival.
    txn:set_priority_offset(began - now)
    return record
end

-- HAProxy 3 does not notice that the HTTP/1 client of a held request has gone. It does while it
-- waits for a server, and it notices a cancelled HTTP/2 stream. So such a request takes a detour
-- to its own frontend as HTTP/2, if a connection can be spared, and is held there. 2.6.12 needs
-- none, and would pass off a reply that was cut short as whole.
local function needs_detour(txn, record)
    if record.hold_ms == "0" or not txn:get_var("proc.detours") then return false end
    if txn.f:fc_http_major() ~= 1 or txn.f:req_ver() ~= "1.1" then return false end
    if maps.stopping(txn) or txn.f:req_fhdr("upgrade") then return false end
    local info = core.get_info()
    return 2 * info.CurrConns < info.Maxconn
end

return { hold = hold, needs_detour = needs_detour, count_refusal = count_refusal }
