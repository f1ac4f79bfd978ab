#!lua flags=allow-oom
-- Deletes the keys of a pool that has ended, if its stream is empty and the lease is the caller's.
local lease, stream = KEYS[1], KEYS[2]
if redis.call("HGET", lease, "epoch") ~= ARGV[1] or redis.call("XLEN", stream) > 0 then return 0 end
redis.call("DEL", unpack(KEYS))
return 1
