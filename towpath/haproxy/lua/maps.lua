-- Reads the maps that the agent keeps up to date. layout.py says what each one contains.

local maps = {
    entries = Map.new("records.map", Map._str),
    state = Map.new("state.map", Map._str),
    owners = Map.new("owners.map", Map._str),
}
local lists = Map.new("lists.map", Map._str)
-- HAProxy loads only the maps that something mentions, and the agent needs these.
Map.new("names.map", Map._str)
Map.new("ways.map", Map._str)

local FIELDS = require("route_fields")

-- Entries that have been split, by their text. The garbage collector empties this table.
local parsed = setmetatable({}, { __mode = "v" })

local function split(text)
    local entry, position = {}, 0
    for field in (text .. "|"):gmatch("([^|]*)|") do
        position = position + 1
        if field ~= "" then entry[FIELDS[position]] = field end
    end
    entry.from_group = text:match("^[^|]*|[^|]*|[^|]*|(.*)")
    return entry
end

-- Turns a route entry into a table by field name, which the caller may change. Empty fields are nil.
function maps.parse(text)
    local known, entry = parsed[text] or split(text), {}
    parsed[text] = known
    for name, value in pairs(known) do entry[name] = value end
    return entry
end

-- The text of an entry that leads straight to `backend`, with the other fields of `entry`.
function maps.decided(entry, backend, prefix)
    return "-|" .. backend .. "|" .. (prefix or "") .. "|" .. (entry.from_group or entry.group)
end

-- A route entry that refuses the request, with this gRPC status or else a 503.
function maps.refusal(entry, grpc_status, reason)
    return {
        backend = "refuse_" .. (entry.group:match("/(grpc)$") or "http"), group = entry.group,
        grpc_status = grpc_status, reason = reason:gsub(" ", "%%20"),
    }
end

-- The key under which this request's route entry was found.
function maps.key_of(txn, entry)
    return txn:get_var("txn.key") or entry.group
end

-- Parses an entry that was looked up again. If it has gone, so has the app of `earlier`.
function maps.parse_or_refuse(text, earlier)
    return text and maps.parse(text) or maps.refusal(earlier, "5", "The app has been removed.")
end

-- A list is stored in numbered pieces, because a map value must fit HAProxy's buffer.
function maps.list(name)
    local pieces = {}
    while true do
        local piece = lists:lookup(name .. "/" .. #pieces + 1)
        if not piece then return table.concat(pieces, ",") end
        pieces[#pieces + 1] = piece
    end
end

-- A request from the gateway needs a backend whose replicas know the model by the name in the
-- request. This prefers `wanted`, and returns nil if there is none. Other requests get `wanted`.
function maps.backend_for_model(txn, entry, wanted)
    local model, found = entry.has_models and txn:get_var("txn.model"), nil
    if not model then return wanted end
    for backend in maps.list(entry.group .. "/serving/" .. model):gmatch("[^,]+") do
        if backend == wanted then return backend end
        found = backend
    end
    return found
end

function maps.stopping(txn)
    local answer = txn.f:stopping()
    return answer == true or answer == 1
end

-- Whether a reload has replaced this worker.
function maps.replaced(txn)
    return maps.stopping(txn) and not maps.state:lookup("last")
end

return maps
