-- Finds the server that `balance: local_first` or `balance: model` prefers.

local list = require("maps").list

-- The number of requests running on a server, or nil if the server is busy, down or deleted.
local function load_of(txn, backend, name, busy_at)
    -- HAProxy 2.6 overwrites the slash in the string that it is given, so each call gets its own.
    local found, running = pcall(txn.f.srv_conn, txn.f, backend .. "/" .. name)
    if not found or running >= busy_at then return nil end
    local still_found, free = pcall(txn.f.srv_conn_free, txn.f, backend .. "/" .. name)
    if not still_found or free == 0 then return nil end
    -- HAProxy gives booleans to Lua as numbers before 3.2.
    local _, up = pcall(txn.f.srv_is_up, txn.f, backend .. "/" .. name)
    if up == true or up == 1 then return running end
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

local function preferred(txn, entry, backend)
    local busy_at = tonumber(entry.busy_at)
    if entry.mode == "*near" then
        return least_loaded(txn, backend, "node", busy_at)
            or least_loaded(txn, backend, "zone", busy_at)
    end
    local model = entry.mode == "*model" and model_of(txn)
    if not model then return nil end
    local digest = txn.c:hex(txn.c:sha1(model))
    return least_loaded(txn, backend, digest, busy_at)
        or first_by_hash(txn, backend, digest, busy_at)
end

return { load_of = load_of, preferred = preferred }
