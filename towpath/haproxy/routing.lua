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

local function replaced(txn)
    local stopping = txn.f:stopping()
    return (stopping == true or stopping == 1) and not state:lookup("last")
end

-- Holding ---------------------------------------------------------------------------------------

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

-- All wake together, in the order they came, and less often the more they are.
local function nap_ms(now)
    local interval = 10
    while interval * 8 < held and interval < 1000 do interval = interval * 2 end
    return interval - now % interval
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
    while record and limit and now - began < limit do
        local nap = nap_ms(now)
        room = room_of(group)
        if not room.tickets[ticket] then room.count, held = room.count + 1, held + 1 end
        room.tickets[ticket] = now + nap + LAPSE_MS
        core.msleep(nap)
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
    return record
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
    if record[HOLD_MS] then record = hold(txn, record, text) end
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
