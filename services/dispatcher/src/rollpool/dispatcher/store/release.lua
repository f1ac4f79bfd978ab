#!lua flags=allow-oom
-- Frees results. Their records stay, so that a late repeat of a submit is not sampled again.
local prefix, job = KEYS[1], ARGV[1]
local freed = {}
for i = 2, #ARGV do
  local key = prefix .. "result:" .. job .. ":" .. ARGV[i]
  local size = redis.call("STRLEN", key)
  if size > 0 then
    local field = "stored:" .. math.floor(redis.call("PEXPIRETIME", key) / 60000)
    freed[field] = (freed[field] or 0) + size
    redis.call("DEL", key)
  end
end
local usage = prefix .. "usage:" .. job
for field, size in pairs(freed) do
  if redis.call("HEXISTS", usage, field) == 1 then redis.call("HINCRBY", usage, field, -size) end
end
