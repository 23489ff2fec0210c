-- Every change to a job. Each operation is atomic, guarded by state and token, and safe to repeat.
--
--   fq:job:ID                  hash    the record; `v` is its format
--   fq:pieces:ID               hash    the results of an unfinished job's segments, by number, and its `timings`
--   fq:jobs                    zset    the operator's ids, at score 0: ids sort by age. Another key has fq:key:KEY:jobs
--   fq:unfinished              hash    by key, how many jobs it has queued or running
--   fq:ended                   zset    finished, by when their retention began; fq:ended:bytes is their size
--   fq:pending:MODEL:LINE      zset    queued and ready, by time of submission
--   fq:lanes:MODEL             zset    the running batches, and the lines PRIORITY:KEY:ORIGIN that may have jobs
--   fq:delayed                 zset    queued and backing off, by when they are due
--   fq:deadlines               zset    queued with a TTL, by when they expire
--   fq:leases                  zset    running, by when the lease ends
--   fq:calm                    hash    when leases were `last` swept, and `since` when without a gap
--   fq:models                  set     every model that has had a job
--   fq:outcomes                hash    how many jobs have ended, by 'MODEL STATUS CODE'
--   fq:once:KEY                string  the job that an idempotency key made, and its request's digest
--   framequeue.MODEL           list    Celery's queue, only read here
--   fq:finished                channel ids of jobs that have just ended or been deleted
--
-- A line is a batch's id, or PRIORITY:KEY:ORIGIN, so that jobs whose files do not come hold up no others. The lines
-- `live` and `bulk` are the operator's jobs that have no files, and all jobs that releases up to 0.4.0 queued.
-- A job that asks for a kind of hardware has a `queue`, MODEL@HARDWARE, which is a model of its own in these keys.
-- The other Lua files follow this one, in one script. records.py puts the constants that it shares before them.
-- Times are microseconds on Redis's clock, so that workers' clocks do not matter.

local MAX_CRASHES, MAX_TRIES, MAX_LOSSES, LOSSES_BEFORE_ALONE = 3, 8, 10, 2
local MAX_OUTAGE_DOUBLINGS = 4
local SWEEP_LIMIT, SCAN_LIMIT = 1000, 5000
local SECOND = 1000000
local RECORD_OVERHEAD_BYTES = 800

local call = redis.call
local clock = call('TIME')
local now = clock[1] * SECOND + clock[2]
local ended = {}
local news = {}  -- The channels on which to say that something is due.
local deliver  -- webhooks.lua
local store_bytes  -- retention.lua

local cursor = 1
local function take()
  cursor = cursor + 1
  return ARGV[cursor]
end
local function more() return cursor < #ARGV end

local function job(id) return 'fq:job:' .. id end
local function index_of(key, kind) return key == OPERATOR and 'fq:' .. kind or 'fq:key:' .. key .. ':' .. kind end
local function pieces(id) return 'fq:pieces:' .. id end
local function pending(model, line) return 'fq:pending:' .. model .. ':' .. line end
local function lanes(model) return 'fq:lanes:' .. model end
local function ended_items(batch) return 'fq:batch:' .. batch .. ':ended' end
local function fields(id, ...) return unpack(call('HMGET', job(id), ...)) end
local function due(key) return call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, SWEEP_LIMIT) end
local function failure(code, message) return cjson.encode({code = code, message = message}) end

local function lines_of(model)
  local lines = {'live', 'bulk'}
  for _, line in ipairs(call('ZRANGE', lanes(model), 0, -1)) do
    if line ~= 'bulk' then lines[#lines + 1] = line end  -- Earlier releases listed it.
  end
  return lines
end

local function backlog(model)
  local count = 0
  for _, line in ipairs(lines_of(model)) do count = count + call('ZCARD', pending(model, line)) end
  return count
end
local function needs_waking(model) return call('LLEN', 'framequeue.' .. model) == 0 and backlog(model) > 0 end

local function open_lane(model, line) call('ZADD', lanes(model), 'NX', 0, line) end

-- Gives the queue and the line in which a job waits, then whatever other fields are named.
local function place_of(id, ...)
  local found = call('HMGET', job(id), 'queue', 'model', 'batch', 'line', 'priority', ...)
  return found[1] or found[2], found[3] or found[4] or found[5], unpack(found, 6)
end

local function holds(id, token)
  local status, holder = fields(id, 'status', 'token')
  return status == 'running' and holder == token
end

local function unindex(id)
  call('ZREM', pending(place_of(id)), id)
  for _, index in ipairs({'fq:delayed', 'fq:deadlines', 'fq:leases'}) do call('ZREM', index, id) end
  call('DEL', pieces(id))
end

local function retain(id, since)
  local bytes = RECORD_OVERHEAD_BYTES
  for _, name in ipairs({'outcome', 'spec', 'metadata'}) do bytes = bytes + call('HSTRLEN', job(id), name) end
  call('HSET', job(id), 'bytes', bytes)
  call('INCRBY', 'fq:ended:bytes', bytes)
  call('ZADD', 'fq:ended', since, id)
end

local function finish(id, status, ...)
  unindex(id)
  call('HSET', job(id), 'status', status, 'finished', now, ...)
  local batch, model, fault, key, webhook = fields(id, 'batch', 'model', 'error', 'key', 'webhook')
  local code = status == 'failed' and string.match(fault, '"code":"([%w_]+)"') or ''
  call('HINCRBY', 'fq:outcomes', model .. ' ' .. status .. ' ' .. code, 1)
  if batch then return call('RPUSH', ended_items(batch), id) end
  ended[#ended + 1] = id
  if key then call('HINCRBY', 'fq:unfinished', key, -1) end
  if webhook then call('HSET', job(id), 'delivery', deliver(key, webhook, 'job.' .. status, id)) end
  retain(id, now)
end

local function expire(id)
  local message = fields(id, 'outages') and "the service's store was away, and the job's ttl ran out"
  finish(id, 'expired', 'error', failure('expired', message or 'no worker took the job within its ttl'))
end

-- A job that comes back keeps its place in the queue.
local function enqueue(id, delay)
  local queue, line, created, deadline, is_keys_line = place_of(id, 'created', 'deadline', 'line')
  if delay then
    call('ZADD', 'fq:delayed', now + delay, id)
  else
    call('ZADD', pending(queue, line), created, id)
    if is_keys_line then open_lane(queue, line) end
  end
  if deadline then call('ZADD', 'fq:deadlines', deadline, id) end
end

local function requeue(id, delay)
  call('ZREM', 'fq:leases', id)
  call('HSET', job(id), 'status', 'queued')
  call('HDEL', job(id), 'token')
  enqueue(id, delay)
end

-- The ways in which an attempt can end. `text` is a failure, or for `succeeded` the result.
local endings = {}

function endings.succeeded(id, text, timings) finish(id, 'succeeded', 'outcome', text, 'timings', timings) end
function endings.stored(id, key, timings) finish(id, 'succeeded', 'pointer', key, 'timings', timings) end
function endings.failed(id, text, timings) finish(id, 'failed', 'error', text, 'timings', timings) end

local function back_off(id, text, span)
  call('HSET', job(id), 'setback', text)
  requeue(id, math.floor(span * (0.75 + math.random() / 2)))
end

function endings.retry(id, text, timings, backoff)
  local tries = call('HINCRBY', job(id), 'retries', 1)
  if tries >= MAX_TRIES then return endings.failed(id, text, timings) end
  back_off(id, text, backoff * 2 ^ (tries - 1))
end

-- The service's own store is away, which is no fault of the job's and costs it no try.
function endings.postponed(id, text, _, backoff)
  back_off(id, text, backoff * 2 ^ math.min(call('HINCRBY', job(id), 'outages', 1) - 1, MAX_OUTAGE_DOUBLINGS))
end

-- Its batch crashed, and nobody knows yet whose fault that was.
function endings.suspected(id)
  call('HSET', job(id), 'alone', 1)
  requeue(id)
end

function endings.crashed_decoder(id, text, timings)
  if call('HINCRBY', job(id), 'crashes', 1) >= MAX_CRASHES then return endings.failed(id, text, timings) end
  requeue(id)
end

-- A decoder serves one job at a time, but the model is shared.
function endings.crashed_model(id, text, timings)
  call('HSET', job(id), 'alone', 1)
  endings.crashed_decoder(id, text, timings)
end

function endings.released(id)
  call('HINCRBY', job(id), 'attempts', -1)
  requeue(id)
end

local function lose(id)
  local losses = call('HINCRBY', job(id), 'losses', 1)
  if losses >= MAX_LOSSES then
    local message = 'its worker vanished ' .. losses .. ' times; the job may need more memory than the host has'
    return endings.failed(id, failure('worker_lost', message), '{}')
  end
  if losses >= LOSSES_BEFORE_ALONE then return endings.suspected(id) end
  requeue(id)
end

local operations = {}

-- Gives, for each job, the id that stands for it, 'reused' if its idempotency key is another request's,
-- 'full' if its key may queue no more, or 'no_room' if it may store no more; then the models whose workers need waking;
-- and the time of creation, which is 0 if this is the same call again after a lost reply.
function operations.submit()
  local ids, models, asleep, created = {}, {}, {}, now
  while more() do
    local id, task, model, priority, cost, ttl = take(), take(), take(), take(), take(), tonumber(take())
    local spec, metadata, blobs, once, digest = take(), take(), take(), take(), take()
    local key, max_queued, webhook, service_url = take(), tonumber(take()), take(), take()
    local bytes, max_bytes, origin = tonumber(take()), tonumber(take()), take()
    local earlier = once ~= '' and call('GET', 'fq:once:' .. once) or ''
    local first, first_digest, archived = string.match(earlier, '(%w+):(%w+)(.*)')
    if first == id then created = 0 end
    if first and (archived ~= '' or call('EXISTS', job(first)) == 1) then
      id = first_digest == digest and first or 'reused'
    elseif call('EXISTS', job(id)) == 1 then
      created = 0
    elseif tonumber(call('HGET', 'fq:unfinished', key) or 0) >= max_queued then
      id = 'full'
    elseif bytes > 0 and not store_bytes(id, key, bytes, max_bytes) then
      id = 'no_room'
    else
      call('HSET', job(id), 'v', FORMAT, 'status', 'queued', 'task', task, 'model', model, 'priority', priority,
        'cost', cost, 'spec', spec, 'metadata', metadata, 'blobs', blobs, 'created', now, 'attempts', 0, 'key', key)
      local name = string.match(model, '(.*)@')
      if name then call('HSET', job(id), 'model', name, 'queue', model) end
      if key ~= OPERATOR or origin ~= '' then call('HSET', job(id), 'line', priority .. ':' .. key .. ':' .. origin) end
      if ttl > 0 then call('HSET', job(id), 'deadline', now + ttl) end
      if webhook ~= '' then call('HSET', job(id), 'webhook', webhook, 'service_url', service_url) end
      if once ~= '' then
        call('SET', 'fq:once:' .. once, id .. ':' .. digest, 'EX', IDEMPOTENCY_SECONDS)
        call('HSET', job(id), 'once', once)
      end
      call('ZADD', index_of(key, 'jobs'), 0, id)
      call('HINCRBY', 'fq:unfinished', key, 1)
      enqueue(id)
    end
    ids[#ids + 1] = id
    models[model] = true
  end
  for model in pairs(models) do
    call('SADD', 'fq:models', model)
    if needs_waking(model) then asleep[#asleep + 1] = model end
  end
  return {ids, asleep, created}
end

-- Gives the positions, from 0, of the claims that no longer hold.
function operations.renew()
  local lease, lost, position = take(), {}, 0
  while more() do
    local id, token = take(), take()
    if holds(id, token) then call('ZADD', 'fq:leases', now + lease, id) else lost[#lost + 1] = position end
    position = position + 1
  end
  return lost
end

-- Gives the pointer that each job has afterwards, so that a worker can remove a file that lost.
function operations.commit()
  local backoff, pointers = tonumber(take()), {}
  while more() do
    local id, token, ending, text, timings = take(), take(), take(), take(), take()
    if holds(id, token) then endings[ending](id, text, timings, backoff) end
    pointers[#pointers + 1] = ending == 'stored' and fields(id, 'pointer') or ''
  end
  return pointers
end

local function cancel(id)
  local status = fields(id, 'status')
  if status == 'queued' or status == 'running' then finish(id, 'canceled') end
end

function operations.cancel()
  local id = take()
  cancel(id)
  return call('HGETALL', job(id))
end

-- Newest first. Gives the id to go on from ('' at the end), and the matching ids.
function operations.list()
  local key, after, limit, status, model, task = take(), take(), tonumber(take()), take(), take(), take()
  local from, found = after == '' and '+' or '(' .. after, {}
  local filtered = status .. model .. task ~= ''
  local span = filtered and SCAN_LIMIT or limit + 1
  local ids = call('ZREVRANGEBYLEX', index_of(key, 'jobs'), from, '-', 'LIMIT', 0, span)
  for _, id in ipairs(ids) do
    local s, m, t = fields(id, 'status', 'model', 'task')
    if (status == '' or s == status) and (model == '' or m == model) and (task == '' or t == task) then
      if #found == limit then return {found[limit], found} end
      found[#found + 1] = id
    end
  end
  return {#ids == span and ids[span] or '', found}
end

-- After an outage every lease looks lapsed, so living workers get time to renew theirs. Only Redis can judge this:
-- a sweep that was sent before it stalled still runs afterwards.
local function has_been_calm(span)
  local last, since = unpack(call('HMGET', 'fq:calm', 'last', 'since'))
  if not last or now - last > span then since = now end
  call('HSET', 'fq:calm', 'last', now, 'since', since)
  return now - since >= span
end

-- Does what time alone brings about. Gives the models whose workers need waking.
function operations.sweep()
  if call('EXISTS', 'fq:leases') == 1 and has_been_calm(tonumber(take())) then
    for _, id in ipairs(due('fq:leases')) do lose(id) end
  end
  for _, id in ipairs(due('fq:deadlines')) do expire(id) end
  for _, id in ipairs(due('fq:delayed')) do
    call('ZREM', 'fq:delayed', id)
    call('HDEL', job(id), 'setback')
    enqueue(id)
  end
  for _, worker in ipairs(due('fq:heartbeats')) do
    call('ZREM', 'fq:heartbeats', worker)
    call('HDEL', 'fq:workers', worker)
  end
  local asleep = {}
  for _, model in ipairs(call('SMEMBERS', 'fq:models')) do
    if needs_waking(model) then asleep[#asleep + 1] = model end
  end
  return asleep
end
