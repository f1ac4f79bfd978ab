#!lua flags=no-writes
-- Gives for each request its result, or a number: 0 unknown, 1 pending, 2 expired. It stops early
-- once it holds `max_bytes`.
local prefix, job, max_bytes = KEYS[1], ARGV[1], tonumber(ARGV[2])
local answers, size = {}, 0
for _, id in ipairs(cmsgpack.unpack(ARGV[3])) do
  local name = job .. ":" .. id
  local ttl_ms = redis.call("PTTL", prefix .. "request:" .. name)
  local answer = ttl_ms == -1 and 1 or 0
  if ttl_ms >= 0 then
    answer = redis.call("GET", prefix .. "result:" .. name)
    if answer then size = size + #answer
    else answer = redis.call("GET", prefix .. "request:" .. name) == "c" and 0 or 2 end
  end
  answers[#answers + 1] = answer
  if size >= max_bytes then break end
end
return answers
