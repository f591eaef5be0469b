-- The Lua entry points, for what is too rare to deserve a rule that every request pays for:
-- refusals, holding, canaries, preferred servers and /-/routes.
-- HAProxy runs one Lua coroutine at a time, so the tables of these modules need no lock.

local choosing, holding, maps = require("choosing"), require("holding"), require("maps")
local guarding, requeueing = require("guarding"), require("requeueing")
local patience = require("patience")

-- Another proxy or the gateway named a group that this proxy may learn of in a moment, so the
-- request is held.
local function unknown(txn)
    local group = txn:get_var("txn.group"):gsub("[^%w_./-]", "_")
    local entry = maps.refusal({ group = group }, "14", "The proxy does not know this app.")
    entry.hold_ms = "2000"
    return entry
end

-- Returns nil if no replica knows the request's model by its name.
local function pick_backend(txn, entry)
    local is_canary = entry.canary and math.random() * 100 < tonumber(entry.canary_percent)
    return maps.backend_for_model(txn, entry, is_canary and entry.canary or entry.backend)
end

-- Picks the backend and server, and leaves a plain route entry for the config's rules to follow.
local function decide(txn, entry, prefix)
    local backend = entry.backend
    if entry.mode == "*free" and not choosing.load_of(txn, backend, entry.server, math.huge) then
        return decide(txn, maps.refusal(entry, "8", "The replica is busy."), prefix)
    elseif entry.reason then
        holding.count_refusal(entry.group)
        txn:set_var("txn.reason", entry.reason)
        txn:set_var("txn.grpc_status", entry.grpc_status)
    else
        backend = pick_backend(txn, entry)
        if not backend then
            txn:set_var("txn.error", "renamed")
            return decide(txn, maps.refusal(entry, "14", "The model has been renamed."), prefix)
        end
        local its_backend, server = choosing.named(txn, entry)
        backend = its_backend or backend
        server = server or choosing.preferred(txn, entry, backend)
        if server then txn:set_var("txn.server", server) end
    end
    txn:set_var("txn.route", maps.decided(entry, backend, prefix))
end

core.register_action("route", { "http-req" }, function(txn)
    local text = txn:get_var("txn.route")
    local entry = maps.parse(text)
    if entry.mode == "*unknown" then entry, text = unknown(txn), nil end
    if not guarding.admits(txn, entry) then return txn:unset_var("txn.route") end
    -- The path matched this prefix, whatever the route becomes while the request is held.
    local prefix = entry.prefix
    -- Look the entry up again, as it may have changed while the body was awaited. Use the group's
    -- key: unlike the route's, it stays valid if the route moves while the request is held.
    if text and (entry.mode == "*model" or entry.hold_ms or txn:get_var("txn.requeued")) then
        text = maps.entries:lookup(maps.key_of(txn, entry))
        entry = requeueing.without_dead_backends(txn, maps.parse_or_refuse(text, entry))
    end
    local terms = patience.terms(txn)
    local waits = entry.hold_ms or patience.must_wait(txn, entry, terms)
    if waits and holding.needs_detour(txn, entry) then
        txn:set_var("txn.detour", true)
        entry = nil
    elseif entry.hold_ms then
        entry = holding.hold(txn, entry, text, terms and terms.limit)
    end
    if entry and terms and terms.limit and not entry.reason then
        -- The request must wait for the backend that it will then be given to.
        entry.backend, entry.canary = pick_backend(txn, entry) or entry.backend, nil
        if patience.must_wait(txn, entry, terms) then
            entry = patience.await_slot(txn, entry, terms)
        end
    end
    if not entry or maps.replaced(txn) then return txn:unset_var("txn.route") end
    if terms then
        txn:set_priority_class(terms.class)
        txn:set_priority_offset(terms.offset - (txn:get_var("txn.held") or 0))
    end
    decide(txn, entry, prefix)
end)

core.register_service("routes", "http", function(applet)
    local members, number = {}, 1
    while core.backends["http_main_" .. number] do
        local routes = maps.list("http_main_" .. number .. "/routes")
        if routes ~= "" then members[#members + 1] = routes end
        number = number + 1
    end
    local endpoint = maps.list("gateway/routes")
    if endpoint ~= "" then members[#members + 1] = endpoint end
    table.sort(members)
    local body = "{" .. table.concat(members, ",") .. "}"
    applet:set_status(200)
    applet:add_header("content-type", "application/json")
    applet:add_header("content-length", #body)
    applet:start_response()
    if applet.method ~= "HEAD" then applet:send(body) end
end)

-- HAProxy turns off O_APPEND on its standard output, the access log. After a truncation it would
-- go on writing at its old offset and leave a hole. All workers share that offset.
core.register_cli({ "rewind", "log" }, "rewind log : empty the access log", function()
    io.stdout:seek("set", 0)
    local file = io.open("access.log", "w")
    if file then file:close() end
end)
