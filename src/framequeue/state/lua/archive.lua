-- The index of the packs in the store, to which finished jobs move when they take too much of Redis.
--
--   fq:packs          zset  every pack, by when its last job's retention began
--   fq:key:KEY:spans  zset  "LAST FIRST PACK", at score 0: a pack has some of the key's ids from FIRST to LAST

local archive = {}

local function spans(key) return 'fq:key:' .. key .. ':spans' end

function archive.has_packs(key) return call('EXISTS', spans(key)) == 1 end

function archive.packs_with(key, id, period_end)
  local names = {}
  for _, span in ipairs(call('ZRANGEBYLEX', spans(key), '[' .. id, '(' .. period_end)) do
    local first, name = string.match(span, '%S+ (%S+) (%S+)')
    if first <= id then names[#names + 1] = name end
  end
  return names
end

function operations.list_spans(args)
  return call('ZREVRANGEBYLEX', spans(args.key), args.below and '(' .. args.below or '+', '[' .. args.down_to,
    'LIMIT', 0, args.limit)
end

function operations.has_pack(args) return call('ZSCORE', 'fq:packs', args.name) end

-- Returns the oldest finished jobs, if all of them together take more than the budget.
function operations.jobs_over_budget(args)
  local room, oldest = args.max_bytes, {}
  if tonumber(call('GET', 'fq:ended:bytes') or 0) <= args.budget then return oldest end
  local found = call('ZRANGEBYSCORE', 'fq:ended', '(0', '+inf', 'WITHSCORES', 'LIMIT', 0, args.max_jobs)
  for i = 1, #found, 2 do
    local fields = read_hash(job(found[i]))
    oldest[#oldest + 1] = {id = found[i], since = tonumber(found[i + 1]), fields = fields}
    room = room - fields.bytes
    if room <= 0 then break end
  end
  return oldest
end

-- Only once, since by a second time the pack may have been restored, and its file removed.
operations.add_pack = only_once(function(args)
  local retention = import('retention')
  for _, id in ipairs(args.ids) do
    local status, deleted = job_fields(id, 'status', 'deleted')
    if deleted or not status then return {added = false} end
  end
  for _, id in ipairs(args.ids) do
    local entry = retention.idempotency_entry(id)
    if entry then call('APPEND', entry, ' ') end  -- Says that the job exists, though not in Redis.
    retention.drop_job(id)
  end
  for _, span in ipairs(args.spans) do call('ZADD', spans(args.key), 0, span) end
  call('ZADD', 'fq:packs', args.since, args.name)
  return {added = true}
end)

function operations.restore_pack(args)
  if call('ZREM', 'fq:packs', args.name) == 0 then return end
  for _, span in ipairs(args.spans) do call('ZREM', spans(args.key), span) end
  for id, fields in pairs(args.jobs) do
    local flat = {}
    for name, value in pairs(fields) do flat[#flat + 1], flat[#flat + 2] = name, value end
    call('HSET', job(id), unpack(flat))
    call('ZADD', index_of(args.key, 'jobs'), 0, id)
    import('jobs').start_retention(id, args.retained_since[id])
  end
end

return archive
