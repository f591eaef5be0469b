-- Requests that wait for their group to have a server, and the count of them.

local bells, maps = require("bells"), require("maps")
local now_ms, parse, refusal = bells.now_ms, maps.parse, maps.refusal

-- HAProxy drops the coroutine of a request whose client has gone, without telling it. So each
-- held request has a ticket, which it renews on every wake and which otherwise lapses.
local rooms, held, last_ticket = {}, 0, 0
local LAPSE_MS = 500

local function room_of(group)
    rooms[group] = rooms[group] or { tickets = {}, count = 0, refused = 0, swept = 0 }
    return rooms[group]
end

local function leave(room, ticket)
    if room.tickets[ticket] then
        room.tickets[ticket], room.count, held = nil, room.count - 1, held - 1
    end
end

local function sweep(room, now)
    if now - room.swept < 50 then return end
    room.swept = now
    for ticket, lapses in pairs(room.tickets) do
        if lapses < now then leave(room, ticket) end
    end
end

local function renew(group, ticket, wakes)
    local room = room_of(group)
    if not room.tickets[ticket] then room.count, held = room.count + 1, held + 1 end
    room.tickets[ticket] = wakes + LAPSE_MS
    return room
end

-- Returns the record to go on with, or nil if this worker has been replaced meanwhile.
local function hold(txn, record, text)
    local group, began = record.group, now_ms()
    local key, room = txn:get_var("txn.key") or group, room_of(group)
    sweep(room, began)
    if record.hold_ms == "0" then return record end
    if room.count >= (tonumber(record.max_queued) or math.huge) and room.count > 0 then
        return refusal(record, "8", "Too many requests are waiting.")
    end
    if room.count == 0 then core.log(core.notice, "holding") end
    last_ticket = last_ticket + 1
    local ticket, now, limit = last_ticket, began, tonumber(record.hold_ms)
    renew(group, ticket, now)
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
            record = latest and parse(latest) or refusal(record, "5", "The app has been removed.")
            limit = tonumber(record.hold_ms)
        end
    end
    leave(room, ticket)
    -- If it has to queue next, its place is the one that it had on arrival.
    txn:set_priority_offset(began - now)
    return record
end

-- Only early 2.6 notices that the HTTP/1 client of a held request has gone. Every version does
-- while it waits for a server, and notices a cancelled HTTP/2 stream. So such a request takes a
-- detour to its own frontend as HTTP/2, if a connection can be spared, and is held there.
local function needs_detour(txn, record)
    if record.hold_ms == "0" or txn.f:fc_http_major() ~= 1 then return false end
    if maps.stopping(txn) or txn.f:req_fhdr("upgrade") then return false end
    local info = core.get_info()
    return 2 * info.CurrConns < info.Maxconn
end

core.register_cli({ "show", "held" }, "show held : waiting and refused requests", function(applet)
    local lines, now = { "# group waiting refused\n" }, now_ms()
    for group, room in pairs(rooms) do
        sweep(room, now)
        lines[#lines + 1] = string.format("%s %d %d\n", group, room.count, room.refused)
        room.refused = 0
        if room.count == 0 then rooms[group] = nil end
    end
    applet:send(table.concat(lines))
end)

local function count_refusal(group)
    local room = room_of(group)
    room.refused = room.refused + 1
end

return { hold = hold, needs_detour = needs_detour, count_refusal = count_refusal }
