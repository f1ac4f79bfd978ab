#!lua flags=allow-oom
-- Takes a pool's lease if it is free, giving the new epoch, or else 0. An epoch is at least Redis's
-- time in milliseconds, so it also rises when a failover has lost the last one.
local lease, holder, address = KEYS[1], ARGV[1], ARGV[2]
local ttl_ms, patience_ms, above = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local just_started = ARGV[6] == "1"
local time = redis.call("TIME")
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local held = redis.call("HMGET", lease, "holder", "address", "epoch", "until_ms")

-- A process that has just bound the holder's address is its successor.
local ours = held[1] == holder or (just_started and held[2] == address)
if not ours and patience_ms > 0 and not held[4] then
  redis.call("HSET", lease, "until_ms", now_ms)
  return 0
end
if not ours and now_ms < tonumber(held[4] or 0) + patience_ms then return 0 end
local epoch = math.max(tonumber(held[3] or 0) + 1, above + 1, now_ms)
redis.call(
  "HSET", lease, "holder", holder, "address", address, "epoch", epoch, "until_ms", now_ms + ttl_ms)
return epoch
