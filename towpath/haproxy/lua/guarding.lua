-- Refuses the requests that must not reach a replica: those for a hidden path, and those that
-- would go round the keys. wire/hidden_paths.py explains how paths are compared.

local maps = require("maps")

local DECODINGS = 3
local HIDDEN = "This path belongs to the app's sleep, and is not routed.\n"
local NEEDS_KEY = "This app's models need a key, which gRPC cannot show; "
    .. "needs_key: false opens it to everyone."

local function words(path)
    for _ = 1, DECODINGS do
        path = path:gsub("%%(%x%x)", function(hex) return string.char(tonumber(hex, 16)) end)
    end
    path = path:gsub("[\128-\255]", function(byte) return (" %x "):format(byte:byte()) end)
    local found = {}
    for word in path:lower():gmatch("[a-z0-9_-]+") do found[#found + 1] = word end
    return found
end

local function contains(found, hidden)
    if #hidden == 0 then return #found == 0 end
    local matched = 0
    for _, word in ipairs(found) do
        if word == hidden[matched + 1] then matched = matched + 1 end
    end
    return matched == #hidden
end

local function is_hidden(txn, entry)
    local path = txn:get_var("txn.path") or txn.f:url()
    local found = words(path:sub(#(entry.prefix or "") + 1))
    for hidden in maps.list(entry.group .. "/hidden"):gmatch("[^,]+") do
        if contains(found, words(hidden)) then return true end
    end
    return false
end

-- While the agent is down the maps do not change. But the keys that the controller sends to the
-- gateway pass through this proxy, and own_replies.cfg.j2 takes note of that.
local function is_closed(txn, entry)
    return entry.keyless == "closed" or txn:get_var("proc.has_keys") == maps.state:lookup("key")
end

-- Each of these ends the request, and does not return.
local function refuse_path(txn)
    local reply = txn:reply({ status = 404, body = HIDDEN })
    reply:add_header("content-type", "text/plain")
    txn:done(reply)
end

local function refuse_call(txn)
    local reply = txn:reply({ status = 200 })
    reply:add_header("content-type", "application/grpc")
    reply:add_header("grpc-status", "16")
    reply:add_header("grpc-message", NEEDS_KEY)
    txn:done(reply)
end

-- Whether the request may go on. It returns false for a pin, which is then refused as unknown.
local function admits(txn, entry)
    if entry.hides and is_hidden(txn, entry) then refuse_path(txn) end
    if not (entry.keyless and is_closed(txn, entry)) then return true end
    if not txn:get_var("txn.pin") then refuse_call(txn) end
    return false
end

return { admits = admits }
