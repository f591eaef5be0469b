-- What is too rare to cost every request a rule: holding, canaries, preferred servers, /-/routes.
-- HAProxy runs one Lua coroutine at a time, so the tables of these modules need no lock.

local choosing, holding, maps = require("choosing"), require("holding"), require("maps")

local function unknown(txn)
    local group = txn:get_var("txn.group"):gsub("[^%w_./-]", "_")
    local record = maps.refusal({ group = group }, "14", "The home proxy does not know this app.")
    record.hold_ms = "2000"
    return record
end

local function decide(txn, record, prefix)
    local backend = record.backend
    if record.mode == "*free" and not choosing.load_of(txn, backend, record.server, math.huge) then
        return decide(txn, maps.refusal(record, "8", "The replica is busy."), prefix)
    elseif record.reason then
        holding.count_refusal(record.group)
        txn:set_var("txn.reason", record.reason)
        txn:set_var("txn.grpc_status", record.grpc_status)
    else
        if record.canary and math.random() * 100 < tonumber(record.canary_percent) then
            backend = record.canary
        end
        local server = choosing.preferred(txn, record, backend)
        if server then txn:set_var("txn.server", server) end
    end
    txn:set_var("txn.route", table.concat({
        "-", backend, prefix or "", record.group, record.server or "", record.max_queued or "",
    }, "|"))
end

core.register_action("route", { "http-req" }, function(txn)
    local text = txn:get_var("txn.route")
    local record = maps.parse(text)
    if record.mode == "*unknown" then record, text = unknown(txn), nil end
    -- The path matched this prefix, whatever the route becomes while the request is held.
    local prefix = record.prefix
    if record.mode == "*model" then -- It may have changed while the body was awaited.
        text = maps.records:lookup(maps.key_of(txn, record))
        record = maps.parse_or_refuse(text, record)
    end
    if record.hold_ms and holding.needs_detour(txn, record) then
        txn:set_var("txn.detour", true)
        record = nil
    elseif record.hold_ms then
        record = holding.hold(txn, record, text)
    end
    if not record or maps.replaced(txn) then return txn:unset_var("txn.route") end
    decide(txn, record, prefix)
end)

core.register_service("routes", "http", function(applet)
    local members, number = {}, 1
    while core.backends["http_main_" .. number] do
        local routes = maps.list("http_main_" .. number .. "/routes")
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

-- HAProxy turns off O_APPEND on its standard output, so after a truncation it would write on at
-- its old offset, behind a hole. Every worker shares that offset.
core.register_cli({ "rewind", "log" }, "rewind log : empty the access log", function()
    io.stdout:seek("set", 0)
    local file = io.open("access.log", "w")
    if file then file:close() end
end)
