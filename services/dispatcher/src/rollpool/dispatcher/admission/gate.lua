-- The accept step's side of admission. It refuses a request only in enforce mode, and only when
-- both its partition and its job's share of it are used up. Without a budget it admits everything.
--
-- The budget hash, which the pool's reader publishes (budget.py). All amounts are tokens.
--   format, mode
--   partition:P     "open", or: room, retry delay in ms, a new job's room, a new job's price
--   job:UID:P       room within its share, price of a sequence
--   drawn:FIELD     what was accepted against FIELD that the reader has not yet counted
-- The counters hash has admitted:P and refused:P, for published partitions alone.
local function open_admission(budget_key, counters_key)
  local head = redis.call('HMGET', budget_key, 'format', 'mode')
  if head[1] ~= '1' then
    return { admit = function() return 0 end, flush = function() end }
  end
  local enforce = head[2] == 'enforce'
  local lines, counts = {}, {}

  local function line(field)
    local found = lines[field]
    if not found then
      local stored = redis.call('HMGET', budget_key, field, 'drawn:' .. field)
      found = { published = stored[1], drawn = tonumber(stored[2]) or 0, drawing = 0 }
      for word in string.gmatch(stored[1] or '', '%S+') do
        found[#found + 1] = tonumber(word)
      end
      lines[field] = found
    end
    return found
  end

  local function admit(job_uid, name, n, limit, continued)
    local partition = line('partition:' .. name)
    if not partition.published then
      name = ''
      partition = line('partition:')
    end
    local room, delay_ms = partition[1], 0
    if room then
      local job = line('job:' .. job_uid .. ':' .. name)
      local exempt = continued == true or (tonumber(continued) or 0) > 0
      local full = partition.drawn + partition.drawing >= room
      if full and job.drawn + job.drawing >= (job[1] or partition[3]) and not exempt then
        delay_ms = partition[2]
      end
      if delay_ms == 0 or not enforce then
        local cost = tonumber(n) * math.min(tonumber(limit), job[2] or partition[4])
        job.drawing = job.drawing + cost
        partition.drawing = partition.drawing + cost
        if name ~= '' then
          local pool = line('partition:')
          pool.drawing = pool.drawing + cost
        end
      end
    end
    local counter = (delay_ms > 0 and 'refused:' or 'admitted:') .. name
    counts[counter] = (counts[counter] or 0) + 1
    return enforce and delay_ms or 0
  end

  local function flush()
    for field, found in pairs(lines) do
      if found.drawing > 0 then
        redis.call('HINCRBYFLOAT', budget_key, 'drawn:' .. field, found.drawing)
      end
    end
    for counter, count in pairs(counts) do
      redis.call('HINCRBY', counters_key, counter, count)
    end
    lines, counts = {}, {}
  end

  return { admit = admit, flush = flush }
end
