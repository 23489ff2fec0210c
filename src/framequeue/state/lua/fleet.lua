-- Who is working, and how the queues stand.
--
--   fq:workers        hash  what each worker last announced
--   fq:heartbeats     zset  workers, by when their announcement lapses
--   fq:weights        hash  by model, the digest of the weights that may claim from its queues
--   fq:holders:MODEL  zset  the workers that have those weights, by when their announcement lapses

local queues = import('queues')

function operations.announce(args)
  local holders, lapses = 'fq:holders:' .. args.model, now + (args.leaving and 0 or LEASE)
  call('HSET', 'fq:workers', args.worker, args.info)
  call('ZADD', 'fq:heartbeats', lapses, args.worker)
  call('ZREM', holders, args.worker)
  call('ZREMRANGEBYSCORE', holders, '-inf', now)
  if args.weights ~= '' then
    if call('EXISTS', holders) == 0 then call('HSET', 'fq:weights', args.model, args.weights) end
    if call('HGET', 'fq:weights', args.model) == args.weights then call('ZADD', holders, lapses, args.worker) end
  end
  local backlog = queues.backlog(args.model) + queues.backlog(args.hardware_queue)
  return {weights = call('HGET', 'fq:weights', args.model) or '', backlog = backlog}
end

local function drop_silent_workers()
  for _, worker in ipairs(due('fq:heartbeats')) do
    call('ZREM', 'fq:heartbeats', worker)
    call('HDEL', 'fq:workers', worker)
  end
end

local function describe(queue)
  local model, hardware = string.match(queue, '[^@]*'), string.match(queue, '@(.*)')
  local info = {model = model, hardware = hardware, queued = queues.backlog(queue), age = 0, live_age = 0}
  for _, line in ipairs(queues.lines(queue)) do
    local seconds = (now - (call('ZRANGE', queues.pending(queue, line), 0, 0, 'WITHSCORES')[2] or now)) / 1e6
    info.age = math.max(info.age, seconds)
    if queues.owner_of(line) == 'live' then info.live_age = math.max(info.live_age, seconds) end
  end
  return info
end

function operations.overview()
  local names, described, workers = call('SMEMBERS', 'fq:models'), {}, {}
  table.sort(names)
  for i, queue in ipairs(names) do described[i] = describe(queue) end
  for i, worker in ipairs(call('ZRANGEBYSCORE', 'fq:heartbeats', now + 1, '+inf')) do
    workers[i] = call('HGET', 'fq:workers', worker)
  end
  local in_progress = call('ZCARD', 'fq:leases') + call('ZCARD', 'fq:delayed')
  return {in_progress = in_progress, queues = described, workers = workers, batches = call('ZCARD', 'fq:batches:leases')}
end

function operations.totals()
  local ended, running = {}, {}
  for name, count in pairs(read_hash('fq:outcomes') or {}) do
    local model, status, code = string.match(name, '(%S*) (%S*) (%S*)')
    ended[#ended + 1] = {model = model, status = status, code = code, jobs = count}
  end
  for _, id in ipairs(call('ZRANGE', 'fq:batches:leases', 0, -1)) do
    local status, model, queue, progress, alive = batch_fields(id, 'status', 'model', 'queue', 'progress', 'alive')
    if status == 'running' then
      running[#running + 1] = {model = model, hardware = string.match(queue or '', '@(.*)'),
        progress = progress or '{}', untended_seconds = (now - alive) / 1e6}
    end
  end
  return {ended = ended, batches = running}
end

return {drop_silent_workers = drop_silent_workers}
