#!lua flags=allow-oom
-- Stores a cancellation in the stream, and a mark under each key that is still free, which a later
-- submit will find. Gives the entry's id.
local stream, cancellation, ttl_ms = KEYS[1], ARGV[1], ARGV[2]
for i = 2, #KEYS do redis.call("SET", KEYS[i], "c", "NX", "PX", ttl_ms) end
return redis.call("XADD", stream, "*", "x", cancellation)
