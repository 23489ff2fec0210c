-- Every change to a job. Each operation is atomic, guarded by state and token, and safe to repeat.
--
--   fq:job:ID                  hash    the record; `v` is its format
--   fq:pieces:ID               hash    the results of an unfinished job's segments, by number, and its `timings`
--   fq:jobs                    zset    the operator's ids, at score 0: ids sort by age. Another key has fq:key:KEY:jobs
--   fq:unfinished              hash    by key, how many jobs it has queued or running
--   fq:ended                   zset    finished, by when their retention began; fq:ended:bytes is their size
--   fq:pending:MODEL:LANE      zset    queued and ready, by time of submission. A lane is live, bulk or a batch's id
--   fq:lanes:MODEL             zset    the lanes that take turns after live, by the cost that each has been served
--   fq:delayed                 zset    queued and backing off, by when they are due
--   fq:deadlines               zset    queued with a TTL, by when they expire
--   fq:leases                  zset    running, by when the lease ends
--   fq:calm                    hash    when leases were `last` swept, and `since` when without a gap
--   fq:models                  set     every model that has had a job
--   fq:outcomes                hash    how many jobs have ended, by 'MODEL STATUS CODE'
--   fq:overtaken               hash    by model, the cost of live jobs claimed since a bulk job last was
--   fq:once:KEY                string  the job that an idempotency key made, and its request's digest
--   framequeue.MODEL           list    Celery's queue, only read here
--   fq:finished                channel ids of jobs that have just ended or been deleted
--
-- A job that asks for a kind of hardware has a `queue`, MODEL@HARDWARE, which is a model of its own in these keys.
-- The other Lua files follow this one, in one script. records.py puts the constants that it shares before them.
-- Times are microseconds on Redis's clock, so that workers' clocks do not matter.

local MAX_CRASHES, MAX_TRIES, MAX_LOSSES, LOSSES_BEFORE_ALONE = 3, 8, 10, 2
local SWEEP_LIMIT, SCAN_LIMIT = 1000, 5000
local SECOND = 1000000
local RECORD_OVERHEAD_BYTES = 800

local call = redis.call
local clock = call('TIME')
local now = clock[1] * SECOND + clock[2]
local ended = {}
local news = {}  -- The channels on which to say that something is due.
local deliver  -- webhooks.lua

local cursor = 1
local function take()
  cursor = cursor + 1
  return ARGV[cursor]
end
local function more() return cursor < #ARGV end

local function job(id) return 'fq:job:' .. id end
local function index_of(key, kind) return key == OPERATOR and 'fq:' .. kind or 'fq:key:' .. key .. ':' .. kind end
local function pieces(id) return 'fq:pieces:' .. id end
local function pending(model, lane) return 'fq:pending:' .. model .. ':' .. lane end
local function lanes(model) return 'fq:lanes:' .. model end
local function ended_items(batch) return 'fq:batch:' .. batch .. ':ended' end
local function fields(id, ...) return unpack(call('HMGET', job(id), ...)) end
local function due(key) return call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, SWEEP_LIMIT) end
local function failure(code, message) return cjson.encode({code = code, message = message}) end
local function backlog(model)
  local count = call('ZCARD', pending(model, 'live')) + call('ZCARD', pending(model, 'bulk'))
  for _, lane in ipairs(call('ZRANGE', lanes(model), 0, -1)) do
    if lane ~= 'bulk' then count = count + call('ZCARD', pending(model, lane)) end
  end
  return count
end
local function needs_waking(model) return backlog(model) > 0 and call('LLEN', 'framequeue.' .. model) == 0 end

-- When the queue's oldest job was submitted, if it has any.
local function oldest(model)
  local first
  for _, lane in ipairs({'live', 'bulk', unpack(call('ZRANGE', lanes(model), 0, -1))}) do
    local created = tonumber(call('ZRANGE', pending(model, lane), 0, 0, 'WITHSCORES')[2])
    if created then first = math.min(created, first or created) end
  end
  return first
end

-- A newcomer starts level with the lane that has been served least.
local function open_lane(model, lane)
  call('ZADD', lanes(model), 'NX', call('ZRANGE', lanes(model), 0, 0, 'WITHSCORES')[2] or 0, lane)
end

-- Gives the first job of the least served lane that has any, that lane, and what it has been served.
local function next_in_turn(model)
  local served = call('ZRANGE', lanes(model), 0, -1, 'WITHSCORES')
  for i = 1, #served, 2 do
    local id = call('ZRANGE', pending(model, served[i]), 0, 0)[1]
    if id then
      -- A lane with nothing to do saves up no turns.
      for idle = 1, i - 2, 2 do call('ZADD', lanes(model), served[i + 1], served[idle]) end
      return id, served[i], tonumber(served[i + 1])
    end
  end
end

local function holds(id, token)
  local status, holder = fields(id, 'status', 'token')
  return status == 'running' and holder == token
end

local function unindex(id)
  local model, queue, priority, batch = fields(id, 'model', 'queue', 'priority', 'batch')
  call('ZREM', pending(queue or model, batch or priority), id)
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
  finish(id, 'expired', 'error', failure('expired', 'no worker took the job within its ttl'))
end

-- A job that comes back keeps its place in the queue.
local function enqueue(id, delay)
  local model, queue, priority, batch, created, deadline =
    fields(id, 'model', 'queue', 'priority', 'batch', 'created', 'deadline')
  if delay then
    call('ZADD', 'fq:delayed', now + delay, id)
  else
    call('ZADD', pending(queue or model, batch or priority), created, id)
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

function endings.retry(id, text, timings, backoff)
  local tries = call('HINCRBY', job(id), 'retries', 1)
  if tries >= MAX_TRIES then return endings.failed(id, text, timings) end
  call('HSET', job(id), 'setback', text)
  requeue(id, math.floor(backoff * 2 ^ (tries - 1) * (0.75 + math.random() / 2)))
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
-- or 'full' if its key may queue no more; then the models whose workers need waking; and the time of creation,
-- which is 0 if this is the same call again after a lost reply.
function operations.submit()
  local ids, models, asleep, created = {}, {}, {}, now
  while more() do
    local id, task, model, priority, cost, ttl = take(), take(), take(), take(), take(), tonumber(take())
    local spec, metadata, blobs, once, digest = take(), take(), take(), take(), take()
    local key, max_queued, webhook, service_url = take(), tonumber(take()), take(), take()
    local earlier = once ~= '' and call('GET', 'fq:once:' .. once) or ''
    local first, first_digest, archived = string.match(earlier, '(%w+):(%w+)(.*)')
    if first and (archived ~= '' or call('EXISTS', job(first)) == 1) then
      id = first_digest == digest and first or 'reused'
    elseif call('EXISTS', job(id)) == 1 then
      created = 0
    elseif tonumber(call('HGET', 'fq:unfinished', key) or 0) >= max_queued then
      id = 'full'
    else
      call('HSET', job(id), 'v', FORMAT, 'status', 'queued', 'task', task, 'model', model, 'priority', priority,
        'cost', cost, 'spec', spec, 'metadata', metadata, 'blobs', blobs, 'created', now, 'attempts', 0, 'key', key)
      local name = string.match(model, '(.*)@')
      if name then call('HSET', job(id), 'model', name, 'queue', model) end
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

-- Takes jobs, in order, while their cost fits in `room`. One that must run alone costs the whole window;
-- any other costs half of it at most, so that the next can be decoded meanwhile.
-- Live jobs may use `spare` as well, so that a worker that is full of bulk work still takes them.
-- Adds to `jobs`. Gives the room that the next one needs (0 if there is none), and the room and spare that are left.
local function claim_from(model, jobs, token, lease, room, window, spare)
  local overtaken = tonumber(call('HGET', 'fq:overtaken', model) or 0)
  local overtaken_before, needed = overtaken, 0
  open_lane(model, 'bulk')

  -- Whether the job has left the queue.
  local function claim(id, lane, waiting_lane)
    local whole_cost, alone, deadline, task, spec, created, v =
      fields(id, 'cost', 'alone', 'deadline', 'task', 'spec', 'created', 'v')
    if tonumber(v) > FORMAT then
      finish(id, 'failed', 'error', failure('newer_format', 'a newer framequeue made this job; upgrade the workers'))
      return true
    end
    if deadline and tonumber(deadline) <= now then
      expire(id)
      return true
    end
    local cost = alone and window or math.min(whole_cost, math.ceil(window / 2))
    if cost > room + (lane == 'live' and not alone and spare or 0) then
      needed = cost
      return false
    end
    room = room - cost
    if alone then spare = 0 end
    if lane ~= 'live' then
      overtaken = 0
      call('ZINCRBY', lanes(model), whole_cost, lane)
    elseif waiting_lane then
      overtaken = overtaken + cost
    end
    call('ZREM', pending(model, lane), id)
    if deadline then call('ZREM', 'fq:deadlines', id) end
    call('ZADD', 'fq:leases', now + lease, id)
    call('HSET', job(id), 'status', 'running', 'token', token, 'started', now)
    call('HINCRBY', job(id), 'attempts', 1)
    jobs[#jobs + 1] = {id, cost, task, spec, lane, now - created}
    return true
  end

  repeat
    local live, bulk, lane = call('ZRANGE', pending(model, 'live'), 0, 0)[1], next_in_turn(model)
    local bulk_first = bulk and (overtaken >= LIVE_PER_BULK or not live)
    needed = 0
    -- A worker with room to spare is doing bulk work already, so a live job need not wait behind more of it.
    local moved = (bulk_first and claim(bulk, lane))
      or (live and (not bulk_first or spare > 0) and claim(live, 'live', lane))
  until not moved
  if overtaken ~= overtaken_before then call('HSET', 'fq:overtaken', model, overtaken) end
  return needed, room, spare
end

-- Of a model's queue and that of the worker's hardware, the one with the older job has the first call on the room.
-- Gives the jobs, the room that the next one needs, and the queues for which another worker should be woken.
function operations.claim()
  local model, token, lease = take(), take(), take()
  local room, window, spare = tonumber(take()), tonumber(take()), tonumber(take())
  local own, weights = take(), take()
  local queues, jobs, needed, asleep = {model}, {}, 0, {}
  if weights ~= '' and (call('HGET', 'fq:weights', model) or weights) ~= weights then return {jobs, needed, asleep} end
  local since = own ~= model and call('SISMEMBER', 'fq:models', own) == 1 and oldest(own)
  if since then table.insert(queues, since <= (oldest(model) or since) and 1 or 2, own) end
  for _, queue in ipairs(queues) do
    local wanted
    wanted, room, spare = claim_from(queue, jobs, token, lease, needed > 0 and math.min(room, 0) or room, window, spare)
    if needed == 0 then needed = wanted end
    if needs_waking(queue) then asleep[#asleep + 1] = queue end
  end
  return {jobs, needed, asleep}
end

-- Keeps segments' results for the job's next attempt, and charges their cost to its batch's lane.
-- Says whether the worker should 'stop' for a pause, 'share' with jobs that are due first, or 'go' on.
function operations.save_pieces()
  local id, token, cost = take(), take(), take()
  if not holds(id, token) then return 'stop' end
  while more() do call('HSET', pieces(id), take(), take()) end
  call('HDEL', job(id), 'losses', 'retries')  -- A job that moves on is not one that keeps failing.
  local model, lane = fields(id, 'model', 'batch')
  local served = call('ZADD', lanes(model), 'XX', 'INCR', cost, lane)
  if not served then return 'stop' end
  local _, due_lane, its_served = next_in_turn(model)
  local behind = due_lane and due_lane ~= lane and its_served < tonumber(served)
  return (behind or call('ZCARD', pending(model, 'live')) > 0) and 'share' or 'go'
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
