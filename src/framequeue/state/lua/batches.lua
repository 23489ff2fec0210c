-- Every change to a batch. Its items are jobs with a `batch` field, which fq:jobs does not list.
--
--   fq:batch:ID         hash  the record; `v` is its format
--   fq:batch:ID:items   set   its jobs, until their rows are written
--   fq:batch:ID:ended   list  those that have ended, until the dispatcher says that it has them
--   fq:batch:ID:events  list  what has happened to it, as TYPE:TIME
--   fq:batches          zset  the operator's ids, at score 0: ids sort by age. Another key has fq:key:KEY:batches
--   fq:batches:ended    zset  those that have ended, by when
--   fq:batches:leases   zset  those that need a dispatcher, by when another may take them
--   fq:outputs          hash  by output, the batch that has it
--   fq:batches          channel  says that a batch needs a dispatcher

local queues = import('queues')

local KEPT_EVENTS = 50
local MAX_RUNNING_BATCHES = 100  -- For one key. Each costs a dispatcher threads and a window of jobs.
local ENDED_ITEM = {'status', 'outcome', 'pointer', 'error', 'timings', 'started', 'finished'}

local function items(id) return batch(id) .. ':items' end
local function ended_items(id) return batch(id) .. ':ended' end

local function queue_of(id)
  local queue, model = batch_fields(id, 'queue', 'model')
  return queue or model, model
end

local function add_event(id, event)
  call('RPUSH', batch(id) .. ':events', event .. ':' .. string.format('%d', now))
  call('LTRIM', batch(id) .. ':events', -KEPT_EVENTS, -1)
  local key, webhook = batch_fields(id, 'key', 'webhook')
  if webhook and webhook ~= '' and event ~= 'resumed' then
    -- A snapshot, since the batch may move on before this is sent.
    local snapshot = cjson.encode({call('HGETALL', batch(id)), call('LRANGE', batch(id) .. ':events', 0, -1)})
    import('webhooks').add(key or OPERATOR, webhook, 'batch.' .. event, id, snapshot)
  end
end

-- Workers claim a batch's items only while it is running.
local function set_status(id, status, error)
  local queue = queue_of(id)
  call('HSET', batch(id), 'status', status, 'error', error or '')
  if status == 'running' then queues.open(queue, id) else queues.close(queue, id) end
end

local function call_dispatcher(id)
  call('ZADD', 'fq:batches:leases', 'NX', 0, id)
  publish('fq:batches')
end

local function pause(id, error)
  set_status(id, 'paused', error)
  add_event(id, 'paused')
end

local function resume(id)
  call('HSET', batch(id), 'resumed_from', batch_fields(id, 'error'), 'alive', now)
  call('HDEL', batch(id), 'finished', 'warned')
  call('ZREM', 'fq:batches:ended', id)
  set_status(id, 'running')
  call_dispatcher(id)
  add_event(id, 'resumed')
end

local function is_dead(id)
  local status, alive = batch_fields(id, 'status', 'alive')
  return status == 'running' and alive + LEASE <= now
end

local function has_stopped(id)
  local status, interrupted = batch_fields(id, 'status', 'interrupted')
  return status == 'paused' or (status == 'running' and interrupted) or is_dead(id)
end

-- Gives the output to a batch, or else returns the batch that is using it.
local function occupy(out, id)
  local other = call('HGET', 'fq:outputs', out)
  if other and other ~= id then
    if is_dead(other) then
      set_status(other, 'canceled', failure('replaced', 'it had no dispatcher, and ' .. id .. ' took its output'))
    elseif batch_fields(other, 'status') ~= 'canceled' then
      return other
    end
  end
  call('HSET', 'fq:outputs', out, id)
end

local function running_batches(key)
  local count = 0
  for _, id in ipairs(call('ZRANGE', 'fq:batches:leases', 0, -1)) do
    if batch_fields(id, 'key') == key then count = count + 1 end
  end
  return count
end

-- Returns the `id` that stands for the request, or else a `refusal`.
function operations.create_batch(args)
  local id, out, entry = args.id, args.out, 'fq:once:batch:' .. args.idempotency_key
  local first = call('GET', entry) or id
  if call('EXISTS', batch(first)) == 1 then
    return batch_fields(first, 'digest') == args.digest and {id = first} or {refusal = 'key_reused'}
  end
  local other = call('HGET', 'fq:outputs', out)
  if other and batch_fields(other, 'digest') == args.digest and has_stopped(other) then
    -- The same request, after a pause or a crash, means "go on".
    if batch_fields(other, 'status') == 'paused' then resume(other) end
    call('HSET', batch(other), 'plan', args.plan, 'webhook', args.webhook)
    id = other
  elseif running_batches(args.key) >= MAX_RUNNING_BATCHES then
    return {refusal = 'too_many_batches', limit = MAX_RUNNING_BATCHES}
  elseif out ~= '' and occupy(out, id) then
    return {refusal = 'output_busy', other = other}
  else
    call('HSET', batch(id), 'v', FORMAT, 'model', args.model, 'out', out, 'plan', args.plan, 'digest', args.digest,
      'created', now, 'alive', now, 'key', args.key, 'webhook', args.webhook, 'queue', args.queue)
    call('ZADD', index_of(args.key, 'batches'), 0, id)
    call('SADD', 'fq:models', args.queue)
    set_status(id, 'running')
    call_dispatcher(id)
  end
  call('SET', entry, id, 'EX', IDEMPOTENCY_SECONDS)
  return {id = id}
end

local function read_batch(id)
  local record = not string.find(id, ':', 1, true) and read_hash(batch(id), id)  -- With a colon, it is another key.
  if not record then return end
  record.events = call('LRANGE', batch(id) .. ':events', 0, -1)
  record.active = call('ZSCORE', 'fq:batches:leases', id) ~= false
  return record
end

function operations.get_batch(args) return read_batch(args.id) end

function operations.list_batches(args)
  local records = {}
  for _, id in ipairs(newest_first(index_of(args.key, 'batches'), args.after, args.limit)) do
    records[#records + 1] = read_batch(id)
  end
  return records
end

function operations.has_steered(args) return first_reply(args.call) end

-- An action that does not apply changes nothing. Returns the batch that is in the way of a retry, if any.
function operations.steer_batch(args)
  if first_reply(args.call) then return end
  local id, action = args.id, args.action
  local status, finished, out = batch_fields(id, 'status', 'finished', 'out')
  if action == 'pause' and status == 'running' then
    pause(id)
  elseif action == 'resume' and status == 'paused' then
    resume(id)
  elseif action == 'cancel' and (status == 'running' or status == 'paused') then
    set_status(id, 'canceled')
    call_dispatcher(id)
  elseif action == 'retry' and finished then
    local other = out ~= '' and occupy(out, id)
    if other then return other end
    resume(id)
  end
  keep_reply(args.call, true)
end

-- Returns a batch that has no living dispatcher, if there is one.
function operations.claim_batch(args)
  local earlier = first_reply(args.token)
  if earlier then return earlier end
  local id = call('ZRANGEBYSCORE', 'fq:batches:leases', '-inf', now, 'LIMIT', 0, 1)[1]
  if not id then return end
  if batch_fields(id, 'token') then call('HSET', batch(id), 'interrupted', 1) end
  call('ZADD', 'fq:batches:leases', now + LEASE, id)
  call('HSET', batch(id), 'token', args.token, 'alive', now, 'exchanges', 0)
  return keep_reply(args.token, id)
end

function operations.end_batch_leases()
  for _, id in ipairs(call('ZRANGE', 'fq:batches:leases', 0, -1)) do
    call('ZADD', 'fq:batches:leases', 0, id)
    call('HSET', batch(id), 'interrupted', 1)
  end
end

-- For what only the batch's dispatcher may do. A stale token gets nothing; the right one gets the `answer`, and the
-- batch's `status` afterwards.
--
-- Both sides count their `exchanges` of items. If Redis is behind, a failover has lost items that the dispatcher would
-- wait for without end, so the batch is taken anew.
local function under_lease(operate)
  return function(args)
    local id = args.id
    local status, holder, exchanges = batch_fields(id, 'status', 'token', 'exchanges')
    if holder ~= args.token then return end
    if tonumber(exchanges or 0) < args.exchanges then
      call('HDEL', batch(id), 'token')
      call('ZREM', 'fq:batches:leases', id)
      return call_dispatcher(id)
    end
    local answer = operate(id, args, status)
    status, exchanges = batch_fields(id, 'status', 'exchanges')
    return {status = status, exchanges = tonumber(exchanges or 0), answer = answer}
  end
end

operations.renew_batch = under_lease(function(id, args, status)
  call('ZADD', 'fq:batches:leases', now + LEASE, id)
  call('HSET', batch(id), 'alive', now, 'progress', args.progress)
  if args.at_risk and status == 'running' and call('HSETNX', batch(id), 'warned', 1) == 1 then
    add_event(id, 'at_risk')
  end
end)

operations.check_batch = under_lease(function() end)

operations.pause_batch = under_lease(function(id, args, status)
  if status == 'running' and not first_reply(args.call) then pause(id, args.cause) end
  keep_reply(args.call, true)
end)

operations.mark_batch = under_lease(function(id, args) call('HSET', batch(id), args.flag, 1) end)

-- An item's id follows from its input, so what an earlier dispatcher fed is taken over, not done again.
-- Returns the queues that need a wake-up.
operations.feed_items = under_lease(function(id, args)
  local queue, model = queue_of(id)
  for position, item in ipairs(args.items) do
    local status = job_fields(item.id, 'status')
    if status == 'succeeded' then
      call('RPUSH', ended_items(id), item.id)
    elseif status ~= 'queued' and status ~= 'running' then
      call('DEL', job(item.id))
      call('HSET', job(item.id), 'v', FORMAT, 'status', 'queued', 'task', args.task, 'model', model,
        'priority', 'bulk', 'batch', id, 'cost', item.cost, 'spec', item.spec, 'metadata', '{}', 'blobs', '[]',
        'created', now + position, 'attempts', 0)
      if queue ~= model then call('HSET', job(item.id), 'queue', queue) end
      call('SADD', items(id), item.id)
      queues.add(item.id)
    end
  end
  call('HSET', batch(id), 'exchanges', args.exchanges + 1)
  return queues.asleep({queue})
end)

-- The items stay until they are forgotten, so a dispatcher that dies with these in hand loses nothing.
-- An entry leaves the list only when a later call says that it has `received` that far.
operations.collect_items = under_lease(function(id, args)
  local dropped = tonumber(batch_fields(id, 'collected') or 0)
  if args.received > dropped then
    call('LTRIM', ended_items(id), args.received - dropped, -1)
    call('HSET', batch(id), 'collected', args.received)
    dropped = args.received
  end
  local entries, found = call('LRANGE', ended_items(id), 0, args.limit - 1), {}
  for _, item in ipairs(entries) do
    local record = read_fields(job(item), item, ENDED_ITEM)
    if record.status ~= 'queued' and record.status ~= 'running' then found[#found + 1] = record end
  end
  if entries[1] then call('HSET', batch(id), 'exchanges', args.exchanges + 1) end
  return {received = dropped + #entries, items = found}
end)

-- Returns the stored results that nothing points to any more.
operations.forget_items = under_lease(function(id, args)
  local earlier, pointers = first_reply(args.call), {}
  if earlier then return earlier end
  for _, item in ipairs(args.items) do
    pointers[#pointers + 1] = job_fields(item, 'pointer') or nil
    queues.remove(item)
    call('DEL', job(item))
    call('SREM', items(id), item)
  end
  return pointers[1] and keep_reply(args.call, pointers) or pointers
end)

operations.remaining_items = under_lease(function(id, args) return call('SRANDMEMBER', items(id), args.limit) end)

-- `ending` is the status that the dispatcher has acted on, which the batch may have left meanwhile.
operations.release_batch = under_lease(function(id, args, status)
  call('HDEL', batch(id), 'token')
  call('ZREM', 'fq:batches:leases', id)
  if args.ending == 'running' or (args.ending == 'paused' and status ~= 'paused') then
    call('HSET', batch(id), 'interrupted', 1)
    return call_dispatcher(id)
  end
  if args.ending == 'paused' then return end
  if status ~= 'canceled' then set_status(id, args.ending, args.error) end
  local out = batch_fields(id, 'out')
  if call('HGET', 'fq:outputs', out) == id then call('HDEL', 'fq:outputs', out) end
  call('DEL', ended_items(id))
  call('HSET', batch(id), 'finished', now)
  call('HDEL', batch(id), 'interrupted')
  call('ZADD', 'fq:batches:ended', now, id)
  add_event(id, batch_fields(id, 'status'))
end)
