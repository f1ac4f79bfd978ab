#!lua flags=allow-oom
-- Stores a cancellation in the stream, and a mark under each key that is still free, which a later
-- submit will find. Gives the entry's id, or nothing if the job's marks for the hour ran out.
local stream, counter = KEYS[1], KEYS[2]
local cancellation, ttl_ms, most = ARGV[1], ARGV[2], tonumber(ARGV[3])
local entry_id = redis.call("XADD", stream, "*", "x", cancellation)
for i = 3, #KEYS do
  if redis.call("EXISTS", KEYS[i]) == 0 then
    local count = redis.call("INCR", counter)
    if count == 1 then redis.call("EXPIRE", counter, 3600) end
    if count > most then return false end
    redis.call("SET", KEYS[i], "c", "PX", ttl_ms)
  end
end
return entry_id
