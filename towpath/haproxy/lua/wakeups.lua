-- Lets held requests sleep until their route entry may have changed.
--
-- A few held requests simply poll, but thousands would use up a core that way. Lua cannot wake
-- another coroutine, but closing a socket wakes every coroutine that is reading it. So they all
-- read one socket per thread, called a signal. A single watcher at its other end polls for them,
-- and closes the socket when an entry changes. The watcher never sends data, because the readers
-- would share the socket's one buffer.

local maps = require("maps")

local TICK_MS, POLL_LIMIT, LONGEST_MS = 10, 16, 2000
local by_thread = {}

local function now_ms()
    local now = core.now()
    return now.sec * 1000 + now.usec // 1000
end

local function sleep_ticks(ticks)
    core.msleep(ticks * TICK_MS - now_ms() % TICK_MS)
end

local function changed(seen)
    for key, text in pairs(seen) do
        if (maps.entries:lookup(key) or "") ~= text then return true end
    end
    return false
end

core.register_service("watcher", "tcp", function(applet)
    local signal = by_thread[tonumber(applet:getline())]
    if not signal then return end
    signal.watched = true
    while now_ms() < signal.ends and not signal.fired do
        sleep_ticks(2 + signal.keys // 200)
        signal.fired = now_ms() >= signal.quiet_until
            and (changed(signal.seen) or maps.replaced(applet))
    end
end)

-- A signal also fires after at most 2 s, so that the held requests can renew their leases.
local function open(thread, held)
    local last, now, life_ms = by_thread[thread], now_ms(), math.min(200 + 2 * held, LONGEST_MS)
    local signal = { socket = core.tcp(), seen = {}, keys = 0, ends = now + life_ms }
    -- One group's entry that keeps changing must not keep waking the requests of all the others.
    signal.quiet_until = last and last.fired and now + held // 16 or 0
    by_thread[thread] = signal
    signal.socket:settimeout(life_ms / 1000 + 0.1)
    local connected = signal.socket:connect("unix@wakeup.sock")
    signal.broken = not (connected and signal.socket:send(thread .. "\n"))
end

-- The signal to sleep on when `held` requests are held, or nil if they are few enough to poll.
local function find(txn, held)
    if held <= POLL_LIMIT then return nil end
    local thread = txn.f:thread()
    if not by_thread[thread] or by_thread[thread].ends <= now_ms() then open(thread, held) end
    return not by_thread[thread].broken and by_thread[thread] or nil
end

-- Sleeps until the entry of `key` may differ from `text`, which is "" for a missing entry.
local function sleep(signal, held, key, text)
    if not signal then return sleep_ticks(held > POLL_LIMIT and 8 or 1) end
    if not signal.seen[key] then signal.keys = signal.keys + 1 end
    -- If two requests saw different entries, store `true`: no entry equals it, so the signal fires.
    signal.seen[key] = (signal.seen[key] or text) == text and text or true
    signal.socket:receive(1)
    if signal.watched then signal.ends = 0 else signal.broken = true end
end

return { now_ms = now_ms, find = find, sleep = sleep, LONGEST_MS = LONGEST_MS }
