-- Sleeping until a record may have changed.
--
-- Lua cannot wake a coroutine, but a socket that closes wakes all that read it. So a crowd of held
-- requests sleeps on a bell: one socket for each thread, with a watcher at its other end. Nothing
-- is ever sent to the sleepers, as they would share the socket's one buffer.

local maps = require("maps")

local TICK_MS, CROWD = 10, 16
local by_thread = {}

local function now_ms()
    local now = core.now()
    return now.sec * 1000 + now.usec // 1000
end

local function nap(ticks)
    core.msleep(ticks * TICK_MS - now_ms() % TICK_MS)
end

local function changed(seen)
    for key, text in pairs(seen) do
        if (maps.records:lookup(key) or "") ~= text then return true end
    end
    return false
end

core.register_service("watcher", "tcp", function(applet)
    local bell = by_thread[tonumber(applet:getline())]
    if not bell then return end
    bell.watched = true
    while now_ms() < bell.ends and not bell.rang do
        nap(2 + bell.keys // 200)
        bell.rang = now_ms() >= bell.calm_until and (changed(bell.seen) or maps.replaced(applet))
    end
end)

-- A bell also rings after 2 s at most, so that its sleepers can show that they are still there.
local function hang(thread, held)
    local last, now, life_ms = by_thread[thread], now_ms(), math.min(200 + 2 * held, 2000)
    local bell = { socket = core.tcp(), seen = {}, keys = 0, ends = now + life_ms }
    -- A record that keeps changing must not keep waking the requests of others.
    bell.calm_until = last and last.rang and now + held // 16 or 0
    by_thread[thread] = bell
    bell.socket:settimeout(life_ms / 1000 + 0.1)
    bell.broken = not (bell.socket:connect("unix@bell.sock") and bell.socket:send(thread .. "\n"))
end

-- The bell for one of `held` requests. There is none for a few, which poll instead.
local function find(txn, held)
    if held <= CROWD then return nil end
    local thread = txn.f:thread()
    if not by_thread[thread] or by_thread[thread].ends <= now_ms() then hang(thread, held) end
    return not by_thread[thread].broken and by_thread[thread] or nil
end

-- `text` is the record that `key` had, or "" for none.
local function sleep(bell, held, key, text)
    if not bell then return nap(held > CROWD and 8 or 1) end
    if not bell.seen[key] then bell.keys = bell.keys + 1 end
    -- If the sleepers have seen different records, it becomes `true`, which equals no record.
    bell.seen[key] = (bell.seen[key] or text) == text and text or true
    bell.socket:receive(1)
    if bell.watched then bell.ends = 0 else bell.broken = true end
end

return { now_ms = now_ms, find = find, sleep = sleep }
