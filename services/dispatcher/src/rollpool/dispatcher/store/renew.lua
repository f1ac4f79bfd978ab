#!lua flags=allow-oom
-- Extends the lease and writes what only its holder may: strikes and the admission budget. It also
-- deletes spent cancellations. Gives admission's counters, or nothing if the lease has a new epoch.
local lease, stream, strikes, budget, admitted = unpack(KEYS)
local epoch, ttl_ms, cursor, notes = ARGV[1], tonumber(ARGV[2]), ARGV[3], cjson.decode(ARGV[4])
if redis.call("HGET", lease, "epoch") ~= epoch then return false end
local time = redis.call("TIME")
redis.call("HSET", lease, "until_ms", time[1] * 1000 + math.floor(time[2] / 1000) + ttl_ms)

for _, entry_id in ipairs(notes.spent) do redis.call("XDEL", stream, entry_id) end
for entry_id, count in pairs(notes.strikes) do
  if count > 0 and #redis.call("XRANGE", stream, entry_id, entry_id) > 0 then
    redis.call("HSET", strikes, entry_id, count)
  else
    redis.call("HDEL", strikes, entry_id)
  end
end

-- The budget accounts for the entries up to the cursor. What later ones have drawn must stand.
local unread = #redis.call("XRANGE", stream, "(" .. cursor, "+", "COUNT", 1) > 0
for _, field in ipairs(redis.call("HKEYS", budget)) do
  if not (unread and field:sub(1, 6) == "drawn:") then redis.call("HDEL", budget, field) end
end
for field, value in pairs(notes.budget) do redis.call("HSET", budget, field, value) end
redis.call("PEXPIRE", budget, ttl_ms)
return redis.call("HGETALL", admitted)
