-- A claimed job: its lease, and each way in which an attempt ends. Only the claim's token may change it.
--
--   fq:leases  zset  running jobs, by when the lease ends
--   fq:calm    hash  when leases were `last` swept, and `since` when without a gap

local queues, jobs = import('queues'), import('jobs')

local MAX_CRASHES, MAX_TRIES, MAX_LOSSES, LOSSES_BEFORE_ALONE = 3, 8, 10, 2
local MAX_OUTAGE_DOUBLINGS = 4

local function holds(id, token)
  local status, holder = job_fields(id, 'status', 'token')
  return status == 'running' and holder == token
end

local function requeue(id, delay)
  call('ZREM', 'fq:leases', id)
  call('HSET', job(id), 'status', 'queued')
  call('HDEL', job(id), 'token')
  queues.add(id, delay)
end

local function back_off(id, fault, doublings)
  call('HSET', job(id), 'setback', fault)
  requeue(id, math.floor(BACKOFF * 2 ^ doublings * (0.75 + math.random() / 2)))
end

-- claims.py says what each ending means, and what its `body` is.
local endings = {}

function endings.succeeded(id, body, timings) jobs.finish(id, 'succeeded', 'outcome', body, 'timings', timings) end
function endings.stored(id, body, timings) jobs.finish(id, 'succeeded', 'pointer', body, 'timings', timings) end
function endings.failed(id, body, timings) jobs.finish(id, 'failed', 'error', body, 'timings', timings) end

function endings.retry(id, body, timings)
  local tries = call('HINCRBY', job(id), 'retries', 1)
  if tries >= MAX_TRIES then return endings.failed(id, body, timings) end
  back_off(id, body, tries - 1)
end

function endings.postponed(id, body)
  back_off(id, body, math.min(call('HINCRBY', job(id), 'outages', 1) - 1, MAX_OUTAGE_DOUBLINGS))
end

function endings.suspected(id)
  call('HSET', job(id), 'alone', 1)
  requeue(id)
end

function endings.crashed_decoder(id, body, timings)
  if call('HINCRBY', job(id), 'crashes', 1) >= MAX_CRASHES then return endings.failed(id, body, timings) end
  requeue(id)
end

-- A decoder serves one job at a time, but the model is shared.
function endings.crashed_model(id, body, timings)
  call('HSET', job(id), 'alone', 1)
  endings.crashed_decoder(id, body, timings)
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

-- Returns, for each claim, whether it still holds.
function operations.renew_leases(args)
  local held = {}
  for i, claim in ipairs(args.claims) do
    held[i] = holds(claim.id, claim.token)
    if held[i] then call('ZADD', 'fq:leases', now + LEASE, claim.id) end
  end
  return held
end

-- Returns the stored results that their jobs do not point to.
function operations.commit(args)
  local unused = {}
  for _, outcome in ipairs(args.outcomes) do
    local id, body = outcome.id, outcome.body
    if holds(id, outcome.token) then endings[outcome.ending](id, body, outcome.timings) end
    if outcome.ending == 'stored' and job_fields(id, 'pointer') ~= body then unused[#unused + 1] = body end
  end
  return unused
end

-- After an outage every lease looks lapsed, so living workers get time to renew theirs. Only Redis can judge this:
-- a sweep that was sent before it stalled still runs afterwards.
local function has_been_calm(span)
  local last, since = unpack(call('HMGET', 'fq:calm', 'last', 'since'))
  if not last or now - last > span then since = now end
  call('HSET', 'fq:calm', 'last', now, 'since', since)
  return now - since >= span
end

-- Ends the leases, TTLs, back-offs and heartbeats whose time is over. Returns the queues that need a wake-up.
function operations.sweep(args)
  if call('EXISTS', 'fq:leases') == 1 and has_been_calm(args.calm) then
    for _, id in ipairs(due('fq:leases')) do lose(id) end
  end
  for _, id in ipairs(due('fq:deadlines')) do jobs.expire(id) end
  for _, id in ipairs(due('fq:delayed')) do
    call('ZREM', 'fq:delayed', id)
    call('HDEL', job(id), 'setback')
    queues.add(id)
  end
  import('fleet').drop_silent_workers()
  return queues.asleep(call('SMEMBERS', 'fq:models'))
end

return {holds = holds}
