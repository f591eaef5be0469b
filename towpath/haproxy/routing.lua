-- What is too rare to cost every request a rule: holding, canaries, preferred servers, /-/routes.
-- HAProxy runs one Lua coroutine at a time, so the tables here need no lock.

local records = Map.new("records.map", Map._str)
local lists = Map.new("lists.map", Map._str)
local state = Map.new("state.map", Map._str)
-- A map that nothing mentions is not loaded. The agent keeps its own notes in these two.
Map.new("owners.map", Map._str)
Map.new("names.map", Map._str)

-- The fields of a record, as records.py writes them.
local MODE, BACKEND, PREFIX, GROUP, SERVER, MAX_QUEUED = 1, 2, 3, 4, 5, 6
local CANARY, CANARY_PERCENT, BUSY_AT, HOLD_MS, GRPC_STATUS, REASON = 7, 8, 9, 10, 11, 12

local function parse(text)
    local record, position = {}, 0
    for field in (text .. "|"):gmatch("([^|]*)|") do
        position = position + 1
        if field ~= "" then record[position] = field end
    end
    return record
end

local function list(name)
    local pieces = {}
    while true do
        local piece = lists:lookup(name .. "/" .. #pieces + 1)
        if not piece then return table.concat(pieces, ",") end
        pieces[#pieces + 1] = piece
    end
end

local function now_ms()
    local now = core.now()
    return now.sec * 1000 + now.usec // 1000
end

local function stopping(txn)
    local answer = txn.f:stopping()
    return answer == true or answer == 1
end

local function replaced(txn)
    return stopping(txn) and not state:lookup("last")
end

-- Waiting for a record to change ----------------------------------------------------------------

-- Lua cannot wake a coroutine, but a socket that closes wakes all that read it. So a crowd of held
-- requests sleeps on a bell: one socket for each thread, with a watcher at its other end.
local TICK_MS, CROWD = 10, 16
local bells, held = {}, 0

local function nap(now, ticks)
    core.msleep(ticks * TICK_MS - now % TICK_MS)
end

local function changed(seen)
    for key, text in pairs(seen) do
        if (records:lookup(key) or "") ~= text then return true end
    end
    return false
end

core.register_service("watcher", "tcp", function(applet)
    local bell = bells[tonumber(applet:getline())]
    if not bell then return end
    bell.watched = true
    while now_ms() < bell.ends and not bell.rang do
        nap(now_ms(), 2 + bell.keys // 200)
        bell.rang = now_ms() >= bell.calm_until and (changed(bell.seen) or replaced(applet))
    end
end)

-- A bell also rings after 2 s at most, so that requests can renew their tickets.
local function hang_bell(thread, now)
    local last, life_ms = bells[thread], math.min(200 + 2 * held, 2000)
    local bell = { socket = core.tcp(), seen = {}, keys = 0, ends = now + life_ms }
    -- A record that keeps changing must not keep waking the requests of others.
    bell.calm_until = last and last.rang and now + held // 16 or 0
    bells[thread] = bell
    bell.socket:settimeout(life_ms / 1000 + 0.1)
    bell.broken = not (bell.socket:connect("unix@bell.sock") and bell.socket:send(thread .. "\n"))
end

local function bell_for(txn, now)
    if held <= CROWD then return nil end
    local thread = txn.f:thread()
    if not bells[thread] or bells[thread].ends <= now then hang_bell(thread, now) end
    return not bells[thread].broken and bells[thread] or nil
end

local function sleep_on(bell, key, text)
    if not bell.seen[key] then bell.keys = bell.keys + 1 end
    -- If the sleepers have seen different records, it becomes `true`, which equals no record.
    bell.seen[key] = (bell.seen[key] or text) == text and text or true
    bell.socket:receive(1)
    if bell.watched then bell.ends = 0 else bell.broken = true end
end

-- Holding ---------------------------------------------------------------------------------------

-- HAProxy drops the coroutine of a request whose client has gone, without telling it. So each
-- held request has a ticket, which it renews on every wake and which otherwise lapses.
local rooms, last_ticket = {}, 0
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

local function refusal(record, grpc_status, reason)
    local backend = "refuse_" .. (record[GROUP]:match("/(grpc)$") or "http")
    return {
        [BACKEND] = backend, [GROUP] = record[GROUP],
        [GRPC_STATUS] = grpc_status, [REASON] = reason:gsub(" ", "%%20"),
    }
end

-- Returns the record to go on with, or nil if this worker has been replaced meanwhile.
local function hold(txn, record, text)
    local group, began = record[GROUP], now_ms()
    local key, room = txn:get_var("txn.key") or group, room_of(group)
    sweep(room, began)
    if record[HOLD_MS] == "0" then return record end
    if room.count >= (tonumber(record[MAX_QUEUED]) or math.huge) and room.count > 0 then
        return refusal(record, "8", "Too many requests are waiting.")
    end
    if room.count == 0 then core.log(core.notice, "holding") end
    last_ticket = last_ticket + 1
    local ticket, now, limit = last_ticket, began, tonumber(record[HOLD_MS])
    renew(group, ticket, now)
    while record and limit and now - began < limit do
        local bell = bell_for(txn, now)
        room = renew(group, ticket, bell and bell.ends or now)
        if bell then sleep_on(bell, key, text or "") else nap(now, held > CROWD and 8 or 1) end
        now = now_ms()
        local latest = records:lookup(key)
        if room.checked ~= now then room.checked, room.replaced = now, replaced(txn) end
        if room.replaced then
            record = nil
        elseif latest ~= text then
            text = latest
            record = latest and parse(latest) or refusal(record, "5", "The app has been removed.")
            limit = tonumber(record[HOLD_MS])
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
    if record[HOLD_MS] == "0" or txn.f:fc_http_major() ~= 1 then return false end
    if stopping(txn) or txn.f:req_fhdr("upgrade") then return false end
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

-- The access log --------------------------------------------------------------------------------

-- HAProxy turns off O_APPEND on its standard output, so after a truncation it would write on at
-- its old offset, behind a hole. Every worker shares that offset.
core.register_cli({ "rewind", "log" }, "rewind log : empty the access log", function()
    io.stdout:seek("set", 0)
    local file = io.open("access.log", "w")
    if file then file:close() end
end)

-- Preferred servers -----------------------------------------------------------------------------

-- A server's requests, or nil if it is busy. It may have been deleted since the list was read.
local function load_of(txn, backend, name, busy_at)
    -- HAProxy 2.6 overwrites the slash in the string that it is given, so each call gets its own.
    local found, running = pcall(txn.f.srv_conn, txn.f, backend .. "/" .. name)
    if not found or running >= busy_at then return nil end
    local still_found, free = pcall(txn.f.srv_conn_free, txn.f, backend .. "/" .. name)
    if still_found and free ~= 0 then return running end
end

local function least_loaded(txn, backend, tier, busy_at)
    local best, least, ties = nil, math.huge, 0
    for name in list(backend .. "/" .. tier):gmatch("([^,=]+)=") do
        local running = load_of(txn, backend, name, busy_at)
        if running and running < least then least, ties = running, 0 end
        if running == least then
            ties = ties + 1
            if math.random(ties) == 1 then best = name end
        end
    end
    return best
end

-- The finalizer of SplitMix64.
local function mix(x)
    x = (x ~ (x >> 30)) * 0xbf58476d1ce4e5b9
    x = (x ~ (x >> 27)) * 0x94d049bb133111eb
    return x ~ (x >> 31)
end

-- Rendezvous hashing: the order depends on the ids of the model and the targets alone.
local function first_by_hash(txn, backend, digest, busy_at)
    local model, best, highest = tonumber(digest:sub(1, 8), 16) << 32, nil, math.mininteger
    for name, id in list(backend .. "/all"):gmatch("([^,=]+)=(%d+)") do
        local score = mix(model | tonumber(id))
        if score > highest and load_of(txn, backend, name, busy_at) then
            best, highest = name, score
        end
    end
    return best
end

-- json_query fails on "\/", and decodes "\u" rightly only for ASCII. So the rest is decoded first.
local function decoded(json)
    return (json:gsub([[\\]], [[\u005c]])
        :gsub([[\/]], "/")
        :gsub([[\u([dD][89abAB]%x%x)\u([dD][c-fC-F]%x%x)]], function(high, low)
            return utf8.char(0x10000 + (tonumber(high, 16) % 1024 << 10) + tonumber(low, 16) % 1024)
        end)
        :gsub([[\u(%x%x%x%x)]], function(digits)
            local point = tonumber(digits, 16)
            return point >= 0x80 and utf8.char(point)
        end))
end

local function model_of(txn)
    local model = txn.f:req_fhdr("serve_multiplexed_model_id") or txn.f:req_fhdr("x-model-id")
    if not model then
        local body = txn.f:req_body()
        if not body or not body:find("^%s*{") then return nil end
        if body:find("\\", 1, true) then body = decoded(body) end
        model = txn.c:json_query(body, "$.model")
    end
    return type(model) == "string" and model ~= "" and model or nil
end

local function preferred(txn, record, backend)
    local busy_at = tonumber(record[BUSY_AT])
    if record[MODE] == "*near" then
        return least_loaded(txn, backend, "node", busy_at)
            or least_loaded(txn, backend, "zone", busy_at)
    end
    local model = record[MODE] == "*model" and model_of(txn)
    if not model then return nil end
    local digest = txn.c:hex(txn.c:sha1(model))
    return least_loaded(txn, backend, digest, busy_at)
        or first_by_hash(txn, backend, digest, busy_at)
end

-- The action ------------------------------------------------------------------------------------

local function unknown(txn)
    local group = txn:get_var("txn.group"):gsub("[^%w_./-]", "_")
    local record = refusal({ [GROUP] = group }, "14", "The home proxy does not know this app.")
    record[HOLD_MS] = "2000"
    return record
end

local function decide(txn, record, prefix)
    local backend = record[BACKEND]
    if record[MODE] == "*free" and not load_of(txn, backend, record[SERVER], math.huge) then
        return decide(txn, refusal(record, "8", "The replica is busy."), prefix)
    elseif record[REASON] then
        local room = room_of(record[GROUP])
        room.refused = room.refused + 1
        txn:set_var("txn.reason", record[REASON])
        txn:set_var("txn.grpc_status", record[GRPC_STATUS])
    else
        if record[CANARY] and math.random() * 100 < tonumber(record[CANARY_PERCENT]) then
            backend = record[CANARY]
        end
        local server = preferred(txn, record, backend)
        if server then txn:set_var("txn.server", server) end
    end
    txn:set_var("txn.route", table.concat({
        "-", backend, prefix or "", record[GROUP], record[SERVER] or "", record[MAX_QUEUED] or "",
    }, "|"))
end

core.register_action("route", { "http-req" }, function(txn)
    local text = txn:get_var("txn.route")
    local record = parse(text)
    if record[MODE] == "*unknown" then record, text = unknown(txn), nil end
    -- The path matched this prefix, whatever the route becomes while the request is held.
    local prefix = record[PREFIX]
    if record[HOLD_MS] and needs_detour(txn, record) then
        txn:set_var("txn.detour", true)
        record = nil
    elseif record[HOLD_MS] then
        record = hold(txn, record, text)
    end
    if not record or replaced(txn) then return txn:unset_var("txn.route") end
    decide(txn, record, prefix)
end)

core.register_service("routes", "http", function(applet)
    local members, number = {}, 1
    while core.backends["http_main_" .. number] do
        local routes = list("http_main_" .. number .. "/routes")
        if routes ~= "" then members[#members + 1] = routes end
        number = number + 1
    end
    table.sort(members)
    local body = "{" .. table.concat(members, ",") .. "}"
    applet:set_status(200)
    applet:add_header("content-type", "application/json")
    applet:add_header("content-length", #body)
    applet:start_response()
    if applet.method ~= "HEAD" then applet:send(body) end
end)
