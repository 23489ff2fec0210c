-- How a job is submitted, found and ended.
--
--   fq:job:ID      hash     the record; `v` is its format
--   fq:jobs        zset     the operator's ids, at score 0: ids sort by age. Another key has fq:key:KEY:jobs
--   fq:unfinished  hash     by key, how many jobs it has queued or running
--   fq:ended       zset     finished jobs, by when their retention began; fq:ended:bytes is their size
--   fq:outcomes    hash     how many jobs have ended, by 'MODEL STATUS CODE'
--   fq:once:NAME   string   the job that an idempotency key made, and its request's digest
--   fq:finished    channel  ids of jobs that have just ended

local queues = import('queues')
local jobs = {}

local SCAN_LIMIT, PAGE_BYTES = 5000, 8 * 2 ^ 20
local RECORD_OVERHEAD_BYTES = 800
local SUMMARY = {'v', 'task', 'model', 'queue', 'status', 'priority', 'metadata', 'attempts', 'timings', 'error',
  'setback', 'created', 'started', 'finished'}

function jobs.start_retention(id, since)
  local bytes = RECORD_OVERHEAD_BYTES
  for _, name in ipairs({'outcome', 'spec', 'metadata'}) do bytes = bytes + call('HSTRLEN', job(id), name) end
  call('HSET', job(id), 'bytes', bytes)
  call('INCRBY', 'fq:ended:bytes', bytes)
  call('ZADD', 'fq:ended', since, id)
end

-- The one way in which a job ends. The other arguments are fields to set, in pairs.
function jobs.finish(id, status, ...)
  queues.remove(id)
  call('HSET', job(id), 'status', status, 'finished', now, ...)
  local batch_id, model, fault, key, webhook = job_fields(id, 'batch', 'model', 'error', 'key', 'webhook')
  local code = status == 'failed' and string.match(fault, '"code":"([%w_]+)"') or ''
  call('HINCRBY', 'fq:outcomes', model .. ' ' .. status .. ' ' .. code, 1)
  if batch_id then return call('RPUSH', batch(batch_id) .. ':ended', id) end
  publish('fq:finished', id)
  if key then call('HINCRBY', 'fq:unfinished', key, -1) end
  if webhook then call('HSET', job(id), 'delivery', import('webhooks').add(key, webhook, 'job.' .. status, id)) end
  jobs.start_retention(id, now)
end

function jobs.expire(id)
  local message = job_fields(id, 'outages') and "the service's store was away, and the job's ttl ran out"
  jobs.finish(id, 'expired', 'error', failure('expired', message or 'no worker took the job within its ttl'))
end

function jobs.cancel(id)
  local status = job_fields(id, 'status')
  if status == 'queued' or status == 'running' then jobs.finish(id, 'canceled') end
end

local function create(new)
  local id, model = new.id, string.match(new.queue, '[^@]*')
  call('HSET', job(id), 'v', FORMAT, 'status', 'queued', 'task', new.task, 'model', model, 'priority', new.priority,
    'cost', new.cost, 'spec', new.spec, 'metadata', new.metadata, 'blobs', new.blobs, 'created', now, 'attempts', 0,
    'key', new.key)
  if model ~= new.queue then call('HSET', job(id), 'queue', new.queue) end
  if new.key ~= OPERATOR or new.origin ~= '' then
    call('HSET', job(id), 'line', new.priority .. ':' .. new.key .. ':' .. new.origin)
  end
  if new.ttl_microseconds > 0 then call('HSET', job(id), 'deadline', now + new.ttl_microseconds) end
  if new.webhook ~= '' then call('HSET', job(id), 'webhook', new.webhook, 'service_url', new.service_url) end
  if new.idempotency_key ~= '' then
    call('SET', 'fq:once:' .. new.idempotency_key, id .. ':' .. new.digest, 'EX', IDEMPOTENCY_SECONDS)
    call('HSET', job(id), 'once', new.idempotency_key)
  end
  call('ZADD', index_of(new.key, 'jobs'), 0, id)
  call('HINCRBY', 'fq:unfinished', new.key, 1)
  queues.add(id)
end

-- Returns the `id` that stands for the job, with `created` if it is new, or else a `refusal`.
local function submit(new)
  local earlier = new.idempotency_key ~= '' and call('GET', 'fq:once:' .. new.idempotency_key) or ''
  local first, first_digest, archived = string.match(earlier, '(%w+):(%w+)(.*)')
  if first and (archived ~= '' or call('EXISTS', job(first)) == 1) then
    return first_digest == new.digest and {id = first} or {refusal = 'key_reused'}
  elseif call('EXISTS', job(new.id)) == 1 then
    return {id = new.id}
  elseif tonumber(call('HGET', 'fq:unfinished', new.key) or 0) >= new.max_queued then
    return {refusal = 'too_many_jobs'}
  elseif new.stored_bytes > 0 and not import('quota').charge_job(new) then
    return {refusal = 'too_many_bytes'}
  end
  create(new)
  return {id = new.id, created = now}
end

function operations.submit_jobs(args)
  local answers, seen, names = {}, {}, {}
  for i, new in ipairs(args.jobs) do
    answers[i] = submit(new)
    if not seen[new.queue] then seen[new.queue], names[#names + 1] = true, new.queue end
  end
  for _, queue in ipairs(names) do call('SADD', 'fq:models', queue) end
  return {answers = answers, asleep = queues.asleep(names)}
end

function operations.get_job(args) return read_hash(job(args.id), args.id) end

-- Returns the job's `record` or, if Redis has none, the names of the `packs` that may have it.
function operations.find_job(args)
  local record = read_hash(job(args.id), args.id)
  return {record = record, packs = record and {} or import('archive').packs_with(args.key, args.id, args.period_end)}
end

function operations.cancel_job(args)
  jobs.cancel(args.id)
  return read_hash(job(args.id), args.id)
end

-- Newest first, without specs and results. `next` is the id to go on from, or '' at the end.
function operations.list_jobs(args)
  local span = next(args.filters) and SCAN_LIMIT or args.limit + 1
  local ids, bytes = newest_first(index_of(args.key, 'jobs'), args.after, span), 0
  local page = {records = {}, next = ids[span] or '', has_packs = import('archive').has_packs(args.key)}
  for _, id in ipairs(ids) do
    local is_wanted = true
    for name, value in pairs(args.filters) do is_wanted = is_wanted and job_fields(id, name) == value end
    if is_wanted and (#page.records == args.limit or bytes > PAGE_BYTES) then
      page.next = page.records[#page.records].id
      break
    elseif is_wanted then
      local record = read_fields(job(id), id, SUMMARY)
      page.records[#page.records + 1], bytes = record, bytes + #record.metadata
    end
  end
  return page
end

return jobs
