#!lua flags=allow-oom
-- Saves each request's first outcome and deletes its entry, unless the lease has a new epoch.
-- Gives the positions of outcomes whose entries were already gone. It runs at Redis's memory limit
-- too, so that accepted work can finish.
local lease, stream = KEYS[1], KEYS[2]
local prefix, epoch, ttl_ms, channel, notice = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5]
if redis.call("HGET", lease, "epoch") ~= epoch then return false end

local expiry_ms = redis.call("TIME")[1] * 1000 + 1000 + ttl_ms
-- As text, since Redis would otherwise format each number anew for each command.
local result_expiry = string.format("%d", expiry_ms)
local record_expiry = string.format("%d", expiry_ms + ttl_ms)
local jobs, late = {}, {}
for i, request in ipairs(cmsgpack.unpack(ARGV[6])) do
  local entry_id, job, id, number, size, struck = unpack(request)
  if redis.call("XDEL", stream, entry_id) == 1 then
    local result = ARGV[6 + i]
    redis.call("SET", prefix .. "result:" .. job .. ":" .. id, result, "PXAT", result_expiry)
    redis.call("PEXPIREAT", prefix .. "request:" .. job .. ":" .. id, record_expiry)
    if struck then redis.call("HDEL", prefix .. "strikes", entry_id) end
    local sum = jobs[job] or {requests = 0, prompt_bytes = 0, stored = 0, pins = {}}
    jobs[job] = sum
    sum.requests, sum.prompt_bytes = sum.requests + 1, sum.prompt_bytes + size
    sum.stored, sum.pins[number] = sum.stored + #result, (sum.pins[number] or 0) + 1
  else
    late[#late + 1] = i - 1
  end
end

for job, sum in pairs(jobs) do
  local catalog, usage = prefix .. "catalog:" .. job, prefix .. "usage:" .. job
  for number, count in pairs(sum.pins) do
    -- The pins are gone if the job has ended or was rewound.
    local field = "pins:" .. number
    if tonumber(redis.call("HGET", catalog, field) or 0) > count then
      redis.call("HINCRBY", catalog, field, -count)
    else
      redis.call("HDEL", catalog, field)
    end
  end
  redis.call("HINCRBY", usage, "prompt_bytes", -sum.prompt_bytes)
  redis.call("HINCRBY", usage, "stored:" .. math.floor(expiry_ms / 60000), sum.stored)
  if redis.call("HINCRBY", usage, "requests", -sum.requests) <= 0 then
    redis.call("PEXPIREAT", usage, expiry_ms)
  end
end
redis.call("PUBLISH", channel, notice)
return late
