-- What the agent tells the script, through HAProxy's maps.

local maps = { records = Map.new("records.map", Map._str) }
local lists = Map.new("lists.map", Map._str)
local state = Map.new("state.map", Map._str)
-- A map that nothing mentions is not loaded. The agent keeps its own notes in these two.
Map.new("owners.map", Map._str)
Map.new("names.map", Map._str)

-- The fields of a record, as records.py writes them.
local FIELDS = {
    "mode", "backend", "prefix", "group", "server", "max_queued",
    "canary", "canary_percent", "busy_at", "hold_ms", "grpc_status", "reason",
}

function maps.parse(text)
    local record, position = {}, 0
    for field in (text .. "|"):gmatch("([^|]*)|") do
        position = position + 1
        if field ~= "" then record[FIELDS[position]] = field end
    end
    return record
end

function maps.refusal(record, grpc_status, reason)
    return {
        backend = "refuse_" .. (record.group:match("/(grpc)$") or "http"), group = record.group,
        grpc_status = grpc_status, reason = reason:gsub(" ", "%%20"),
    }
end

function maps.key_of(txn, record)
    return txn:get_var("txn.key") or record.group
end

-- The successor of a request's `earlier` record, from the text that its key now has, if any.
function maps.parse_or_refuse(text, earlier)
    return text and maps.parse(text) or maps.refusal(earlier, "5", "The app has been removed.")
end

function maps.list(name)
    local pieces = {}
    while true do
        local piece = lists:lookup(name .. "/" .. #pieces + 1)
        if not piece then return table.concat(pieces, ",") end
        pieces[#pieces + 1] = piece
    end
end

function maps.stopping(txn)
    local answer = txn.f:stopping()
    return answer == true or answer == 1
end

-- Whether this worker has a successor.
function maps.replaced(txn)
    return maps.stopping(txn) and not state:lookup("last")
end

return maps
