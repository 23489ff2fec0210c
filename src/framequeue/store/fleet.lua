-- Who is working, and how the queues stand.
--
--   fq:workers        hash  what each worker last announced
--   fq:heartbeats     zset  workers, by when their announcement lapses
--   fq:weights        hash  by model, the digest of the weights that may claim from its queues
--   fq:holders:MODEL  zset  the workers that have those weights, by when their announcement lapses

-- Gives the weights that stand for the model, and how many jobs wait in the worker's two queues.
function operations.heartbeat()
  local worker, info, lasts, model, own, weights = take(), take(), take(), take(), take(), take()
  call('HSET', 'fq:workers', worker, info)
  call('ZADD', 'fq:heartbeats', now + lasts, worker)
  local holders = 'fq:holders:' .. model
  call('ZREM', holders, worker)
  call('ZREMRANGEBYSCORE', holders, '-inf', now)
  if weights ~= '' then
    if call('EXISTS', holders) == 0 then call('HSET', 'fq:weights', model, weights) end
    if call('HGET', 'fq:weights', model) == weights then call('ZADD', holders, now + lasts, worker) end
  end
  return {call('HGET', 'fq:weights', model) or '', backlog(model) + backlog(own)}
end

-- Gives how long the queue's oldest job has waited, and its oldest live one.
local function ages(queue)
  local age, live_age = 0, 0
  for _, line in ipairs(lines_of(queue)) do
    local waited = now - (call('ZRANGE', pending(queue, line), 0, 0, 'WITHSCORES')[2] or now)
    age = math.max(age, waited)
    if owner_of(line) == 'live' then live_age = math.max(live_age, waited) end
  end
  return age, live_age
end

-- Gives how many jobs are running or backing off, each queue with its backlog and ages, the living workers,
-- and how many batches need a dispatcher.
function operations.survey()
  local queues, workers = {}, {}
  for _, queue in ipairs(call('SMEMBERS', 'fq:models')) do
    queues[#queues + 1] = {queue, backlog(queue), ages(queue)}
  end
  for _, worker in ipairs(call('ZRANGEBYSCORE', 'fq:heartbeats', now + 1, '+inf')) do
    workers[#workers + 1] = call('HGET', 'fq:workers', worker)
  end
  return {call('ZCARD', 'fq:leases') + call('ZCARD', 'fq:delayed'), queues, workers, call('ZCARD', 'fq:batches:leases')}
end

-- Gives the counts of ended jobs; and for each running batch its model, its progress, and the time since a
-- dispatcher last tended it.
function operations.tally()
  local running = {}
  for _, id in ipairs(call('ZRANGE', 'fq:batches:leases', 0, -1)) do
    local status, model, progress, alive = about(id, 'status', 'model', 'progress', 'alive')
    if status == 'running' then running[#running + 1] = {model, progress or '{}', now - alive} end
  end
  return {call('HGETALL', 'fq:outcomes'), running}
end
