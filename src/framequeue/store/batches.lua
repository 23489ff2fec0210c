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
--   fq:replied:CALL     string  for a while, the reply to a call that must not act twice
--   fq:batches          channel  says that a batch needs a dispatcher

local KEPT_EVENTS = 50
local MAX_RUNNING_BATCHES = 100  -- For one key. Each costs a dispatcher threads and a window of jobs.
local REPLY_SECONDS = 900  -- Longer than a client goes on sending a request again.

-- A call whose reply was lost comes again under the same name, perhaps after others have acted.
local function first_reply(name)
  local kept = call('GET', 'fq:replied:' .. name)
  return kept and cjson.decode(kept)
end

local function keep_reply(name, reply)
  call('SET', 'fq:replied:' .. name, cjson.encode(reply), 'EX', REPLY_SECONDS)
  return reply
end

local function batch(id) return 'fq:batch:' .. id end
local function items(id) return batch(id) .. ':items' end
local function about(id, ...) return unpack(call('HMGET', batch(id), ...)) end

local function happened(id, event)
  call('RPUSH', batch(id) .. ':events', event .. ':' .. string.format('%d', now))
  call('LTRIM', batch(id) .. ':events', -KEPT_EVENTS, -1)
  local key, webhook = about(id, 'key', 'webhook')
  if webhook and webhook ~= '' and event ~= 'resumed' then
    -- The batch may move on before this is sent.
    local as_it_is = cjson.encode({call('HGETALL', batch(id)), call('LRANGE', batch(id) .. ':events', 0, -1)})
    deliver(key or OPERATOR, webhook, 'batch.' .. event, id, as_it_is)
  end
end

-- Workers claim a batch's items only while it is running.
local function become(id, status, error)
  local model = about(id, 'model')
  call('HSET', batch(id), 'status', status, 'error', error or '')
  if status == 'running' then open_lane(model, id) else call('ZREM', lanes(model), id) end
end

local function call_dispatcher(id)
  call('ZADD', 'fq:batches:leases', 'NX', 0, id)
  news['fq:batches'] = true
end

local function pause(id, error)
  become(id, 'paused', error)
  happened(id, 'paused')
end

local function resume(id)
  call('HSET', batch(id), 'resumed_from', about(id, 'error'), 'alive', now)
  call('HDEL', batch(id), 'finished', 'warned')
  call('ZREM', 'fq:batches:ended', id)
  become(id, 'running')
  call_dispatcher(id)
  happened(id, 'resumed')
end

local function is_dead(id, lease)
  local status, alive = about(id, 'status', 'alive')
  return status == 'running' and alive + lease <= now
end

local function has_stopped(id, lease)
  local status, interrupted = about(id, 'status', 'interrupted')
  return status == 'paused' or (status == 'running' and interrupted) or is_dead(id, lease)
end

-- Gives the output to a batch, or else gives the batch that is using it.
local function occupy(out, id, lease)
  local other = call('HGET', 'fq:outputs', out)
  if other and other ~= id then
    if is_dead(other, lease) then
      become(other, 'canceled', failure('replaced', 'it had no dispatcher, and ' .. id .. ' took its output'))
    elseif about(other, 'status') ~= 'canceled' then
      return other
    end
  end
  call('HSET', 'fq:outputs', out, id)
end

local function drop_item(id)
  unindex(id)
  call('DEL', job(id))
end

local function running_batches(key)
  local count = 0
  for _, id in ipairs(call('ZRANGE', 'fq:batches:leases', 0, -1)) do
    if about(id, 'key') == key then count = count + 1 end
  end
  return count
end

-- Gives 'ok' and the id that stands for the request, 'busy' and the batch in the way, 'full' and the limit,
-- or 'reused'.
function operations.create_batch()
  local id, model, out, plan, digest, once, lease = take(), take(), take(), take(), take(), take(), take()
  local key, webhook = take(), take()
  local first = call('GET', 'fq:once:batch:' .. once) or id
  if call('EXISTS', batch(first)) == 1 then return {about(first, 'digest') == digest and 'ok' or 'reused', first} end
  local other = call('HGET', 'fq:outputs', out)
  if other and about(other, 'digest') == digest and has_stopped(other, lease) then
    -- The same request, after a pause or a crash, means "go on".
    if about(other, 'status') == 'paused' then resume(other) end
    call('HSET', batch(other), 'plan', plan, 'webhook', webhook)
    id = other
  elseif running_batches(key) >= MAX_RUNNING_BATCHES then
    return {'full', MAX_RUNNING_BATCHES}
  elseif out ~= '' and occupy(out, id, lease) then
    return {'busy', other}
  else
    call('HSET', batch(id), 'v', FORMAT, 'model', model, 'out', out, 'plan', plan, 'digest', digest,
      'created', now, 'alive', now, 'key', key, 'webhook', webhook)
    call('ZADD', index_of(key, 'batches'), 0, id)
    call('SADD', 'fq:models', model)
    become(id, 'running')
    call_dispatcher(id)
  end
  call('SET', 'fq:once:batch:' .. once, id, 'EX', IDEMPOTENCY_SECONDS)
  return {'ok', id}
end

-- Gives the record, its events, and whether it needs a dispatcher.
function operations.get_batch()
  local id = take()
  local active = call('ZSCORE', 'fq:batches:leases', id) and 1 or 0
  return {call('HGETALL', batch(id)), call('LRANGE', batch(id) .. ':events', 0, -1), active}
end

function operations.list_batches()
  local key, after, limit = take(), take(), take()
  return call('ZREVRANGEBYLEX', index_of(key, 'batches'), after == '' and '+' or '(' .. after, '-', 'LIMIT', 0, limit)
end

function operations.has_steered() return first_reply(take() .. take() .. take()) end

-- An action that does not apply changes nothing. Gives the batch that is in the way of a retry, if any.
function operations.steer_batch()
  local id, action, lease, once = take(), take(), take(), take()
  if first_reply(id .. action .. once) then return end
  local status, finished, out = about(id, 'status', 'finished', 'out')
  if action == 'pause' and status == 'running' then
    pause(id)
  elseif action == 'resume' and status == 'paused' then
    resume(id)
  elseif action == 'cancel' and (status == 'running' or status == 'paused') then
    become(id, 'canceled')
    call_dispatcher(id)
  elseif action == 'retry' and finished then
    local other = out ~= '' and occupy(out, id, lease)
    if other then return other end
    resume(id)
  end
  keep_reply(id .. action .. once, true)
end

-- Gives a batch that has no living dispatcher, if there is one.
function operations.claim_batch()
  local token, lease = take(), take()
  local earlier = first_reply(token)
  if earlier then return earlier end
  local id = call('ZRANGEBYSCORE', 'fq:batches:leases', '-inf', now, 'LIMIT', 0, 1)[1]
  if not id then return end
  if about(id, 'token') then call('HSET', batch(id), 'interrupted', 1) end
  call('ZADD', 'fq:batches:leases', now + lease, id)
  call('HSET', batch(id), 'token', token, 'alive', now)
  return keep_reply(token, id)
end

-- For a `serve` that knows its last dispatcher to be dead.
function operations.orphan_batches()
  for _, id in ipairs(call('ZRANGE', 'fq:batches:leases', 0, -1)) do
    call('ZADD', 'fq:batches:leases', 0, id)
    call('HSET', batch(id), 'interrupted', 1)
  end
end

-- What only the batch's dispatcher may do. Each gives its status and an answer, or nothing to a stale token.
local duties = {}

function operations.tend_batch()
  local id, token, duty = take(), take(), take()
  local status, holder = about(id, 'status', 'token')
  if holder ~= token then return end
  local answer = duties[duty](id, status) or 0
  return {about(id, 'status'), answer}
end

function duties.renew(id, status)
  local lease, progress, at_risk = take(), take(), take()
  call('ZADD', 'fq:batches:leases', now + lease, id)
  call('HSET', batch(id), 'alive', now, 'progress', progress)
  if at_risk == '1' and status == 'running' and call('HSETNX', batch(id), 'warned', 1) == 1 then
    happened(id, 'at_risk')
  end
end

function duties.check() end

function duties.pause(id, status)
  local name, cause = take(), take()
  if status == 'running' and not first_reply(name) then pause(id, cause) end
  keep_reply(name, true)
end

-- Once it is `opened`, an `overwrite` has been done. Once it is `superseded`, it deletes nothing.
function duties.mark(id) call('HSET', batch(id), take(), 1) end

-- An item's id follows from its input, so what an earlier dispatcher fed is taken over, not done again.
-- Gives whether the model's workers need waking.
function duties.feed(id)
  local model, task, place = about(id, 'model'), take(), now
  while more() do
    local item, cost, spec = take(), take(), take()
    local status = fields(item, 'status')
    if status == 'succeeded' then
      call('RPUSH', ended_items(id), item)
    elseif status ~= 'queued' and status ~= 'running' then
      place = place + 1
      call('DEL', job(item))
      call('HSET', job(item), 'v', FORMAT, 'status', 'queued', 'task', task, 'model', model, 'priority', 'bulk',
        'batch', id, 'cost', cost, 'spec', spec, 'metadata', '{}', 'blobs', '[]', 'created', place, 'attempts', 0)
      call('SADD', items(id), item)
      enqueue(item)
    end
  end
  return needs_waking(model) and 1 or 0
end

-- The items stay until `forget`, so a dispatcher that dies with these in hand loses nothing.
-- An entry leaves the list only when the next call says how far the last reply went, which is given first.
function duties.collect(id)
  local received, limit, dropped = tonumber(take()), take(), tonumber(about(id, 'collected') or 0)
  if received > dropped then
    call('LTRIM', ended_items(id), received - dropped, -1)
    call('HSET', batch(id), 'collected', received)
    dropped = received
  end
  local entries, found = call('LRANGE', ended_items(id), 0, limit - 1), {}
  for _, item in ipairs(entries) do
    local record = call('HMGET', job(item), 'status', 'outcome', 'pointer', 'error', 'timings', 'started', 'finished')
    if record[1] ~= 'queued' and record[1] ~= 'running' then found[#found + 1] = {item, unpack(record)} end
  end
  return {dropped + #entries, found}
end

-- Gives the stored results that nothing points to any more.
function duties.forget(id)
  local name, pointers = take(), {}
  local earlier = first_reply(name)
  if earlier then return earlier end
  while more() do
    local item = take()
    pointers[#pointers + 1] = fields(item, 'pointer') or nil
    drop_item(item)
    call('SREM', items(id), item)
  end
  return pointers[1] and keep_reply(name, pointers) or pointers
end

function duties.leftovers(id) return call('SRANDMEMBER', items(id), take()) end

-- The dispatcher lets go. `ending` is the status that it has acted on, which the batch may have left meanwhile.
function duties.settle(id, status)
  local ending, error = take(), take()
  call('HDEL', batch(id), 'token')
  if ending == 'running' or (ending == 'paused' and status ~= 'paused') then
    call('HSET', batch(id), 'interrupted', 1)
    call('ZREM', 'fq:batches:leases', id)
    return call_dispatcher(id)
  end
  call('ZREM', 'fq:batches:leases', id)
  if ending == 'paused' then return end
  if status ~= 'canceled' then become(id, ending, error) end
  local out = about(id, 'out')
  if call('HGET', 'fq:outputs', out) == id then call('HDEL', 'fq:outputs', out) end
  call('DEL', ended_items(id))
  call('HSET', batch(id), 'finished', now)
  call('HDEL', batch(id), 'interrupted')
  call('ZADD', 'fq:batches:ended', now, id)
  happened(id, about(id, 'status'))
end
