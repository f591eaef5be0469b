-- Puts a stripped route prefix back into a redirect. A server that is given /guide for
-- /docs/guide redirects to /guide/, which the client must be told as /docs/guide/.
-- builtin/redirects.py makes the same decisions.

local by_host, by_path = Map.new("hosts.map", Map._beg), Map.new("routes.map", Map._beg)

local function without_default_port(authority)
    return (authority:lower():gsub(":80$", ""):gsub(":443$", ""))
end

-- Splits a URL before its path. Returns nil if it is relative, or leads to another site.
local function split(location, authority)
    local origin, named, rest = location:match("^(%a*:?//([^/?#]*))(.*)$")
    if not origin then return location:find("^/") and "" or nil, location end
    if without_default_port(named) == without_default_port(authority) then return origin, rest end
end

local function leads_to_a_route(authority, path)
    local host = authority:match("^[^:/]*"):gsub("%.$", ""):lower()
    local wildcard = host:gsub("^[^.]*", "*", 1)
    return by_host:lookup(host .. path) or by_host:lookup(wildcard .. path) or by_path:lookup(path)
end

core.register_action("restore_prefix", { "http-res" }, function(txn)
    local location, authority = txn.f:res_fhdr("location"), txn:get_var("txn.host") or ""
    local origin, rest = split(location or "", authority)
    if not origin then return end
    local path = rest:match("^[^?#]*") .. "/"
    -- A server that honours X-Forwarded-Prefix also includes what a proxy in front has stripped.
    local forwarded = txn:get_var("txn.forwarded_prefix")
    if forwarded and path:sub(1, #forwarded + 1) == forwarded .. "/" then return end
    if leads_to_a_route(authority, path) then return end
    txn.http:res_set_header("location", origin .. txn:get_var("txn.prefix") .. rest)
end)
