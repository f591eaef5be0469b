-- Finds the server that `balance: local_first`, `model` or `prefix` prefers. Without one, HAProxy
-- takes the server that has the fewest requests, or queues the request for the first free slot.

local list = require("maps").list

local LOAD_BOUND = 1.25 -- As in wire/affinity.py.

-- HAProxy 2.6 overwrites the slash in the "backend/server" string that it is given, so each call
-- needs its own string. Lua keeps those of up to 40 bytes in a hash table, where the overwritten
-- ones would pile up in one bucket and double the CPU of a request. HAProxy stops at the first NUL.
local PADDING = ("\0"):rep(40)

local function fetch(txn, sample, backend, name)
    local found, value = pcall(txn.f[sample], txn.f, backend .. "/" .. name .. PADDING)
    return found and value or nil
end

-- A server's running requests and free slots, or nil if it is down or has just been deleted.
local function state_of(txn, backend, name)
    local up = fetch(txn, "srv_is_up", backend, name)
    local running = fetch(txn, "srv_conn", backend, name)
    local free = fetch(txn, "srv_conn_free", backend, name)
    -- HAProxy gives booleans to Lua as numbers before 3.2.
    if (up == true or up == 1) and running and free then return running, free end
end

-- The number of requests running on a server, or nil if it cannot take another.
local function load_of(txn, backend, name, busy_at)
    local running, free = state_of(txn, backend, name)
    if running and running < busy_at and free > 0 then return running end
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

-- Rendezvous hashing, as in wire/affinity.py: the first server that `fits`, in an order that
-- depends only on the key and the targets' ids.
local function first_by_hash(servers, key, fits)
    local high_bits, best, highest = tonumber(key:sub(1, 8), 16) << 32, nil, math.mininteger
    for name, id in servers:gmatch("([^,=]+)=(%d+)") do
        local score = mix(high_bits | tonumber(id))
        if score > highest and fits(name) then best, highest = name, score end
    end
    return best
end

-- The first server in the key's order that one more request would not put over the load bound.
local function first_within_bound(txn, backend, key)
    local servers, running, free, total, count = list(backend .. "/all"), {}, {}, 0, 0
    for name in servers:gmatch("([^,=]+)=") do
        running[name], free[name] = state_of(txn, backend, name)
        if running[name] then total, count = total + running[name], count + 1 end
    end
    if count == 0 then return nil end
    local bound = math.ceil(LOAD_BOUND * (total + 1) / count)
    -- A slot that HAProxy has just given to a queued request still looks free, and a request that
    -- named that server would wait for it alone. So a server needs more free slots than the
    -- backend has requests that are not running yet.
    local unplaced = math.max(txn.f:be_conn(backend) - total, 0)
    return first_by_hash(servers, key, function(name)
        return running[name] and running[name] < bound and free[name] > unplaced
    end)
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

local MOST_MODEL_MEMBERS, LONGEST_MODEL_MEMBER = 32, 2048

-- Decodes only the values of members named "model", because decoding a whole prompt can take
-- seconds, in which no other request can run Lua. json_query then picks the top-level member.
local function with_models_decoded(body)
    local pieces, copied, searched = {}, 0, 0
    for _ = 1, MOST_MODEL_MEMBERS do
        local _, name_end = body:find('"model"', searched + 1, true)
        if not name_end then break end
        local rest = body:sub(name_end + 1, name_end + LONGEST_MODEL_MEMBER)
        -- With its escapes blanked out, a string ends at the next quote.
        local _, length = rest:gsub([[\.]], "__"):find('^%s*:%s*"[^"]*"')
        searched = name_end + (length or 0)
        if length and rest:sub(1, length):find("\\", 1, true) then
            pieces[#pieces + 1] = body:sub(copied + 1, name_end)
            pieces[#pieces + 1] = decoded(rest:sub(1, length))
            copied = searched
        end
    end
    return copied == 0 and body or table.concat(pieces) .. body:sub(copied + 1)
end

local function model_of(txn)
    local model = txn.f:req_fhdr("serve_multiplexed_model_id") or txn.f:req_fhdr("x-model-id")
    if not model then
        local body = txn.f:req_body()
        if not body or not body:find("^%s*{") then return nil end
        model = txn.c:json_query(with_models_decoded(body), "$.model")
    end
    return type(model) == "string" and model ~= "" and model or nil
end

-- The digest of the model's id. The gateway has already computed it for its requests.
local function model_digest(txn)
    local digest = txn:get_var("txn.model")
    if digest then return digest end
    local model = model_of(txn)
    return model and txn.c:hex(txn.c:sha1(model))
end

local function preferred(txn, entry, backend)
    local busy_at = tonumber(entry.busy_at)
    if entry.mode == "*prefix" then
        local key = (txn:get_var("txn.affinity") or ""):match("^%x+")
        return key and first_within_bound(txn, backend, key)
    elseif entry.mode == "*near" then
        return least_loaded(txn, backend, "node", busy_at)
            or least_loaded(txn, backend, "zone", busy_at)
    end
    local digest = entry.mode == "*model" and model_digest(txn)
    if not digest then return nil end
    return least_loaded(txn, backend, digest, busy_at)
        or first_by_hash(list(backend .. "/all"), digest, function(name)
            return load_of(txn, backend, name, busy_at)
        end)
end

-- The backend and the server that the gateway has asked for by name, if that server is up.
local function named(txn, entry)
    local name = (txn:get_var("txn.affinity") or ""):match("^=(.+)")
    if not name then return nil end
    for _, backend in ipairs({ entry.backend, entry.canary }) do
        if state_of(txn, backend, name) then return backend, name end
    end
end

return { named = named, load_of = load_of, preferred = preferred }
