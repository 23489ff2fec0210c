-- How finished jobs leave Redis: deleted, or moved to a pack in the store. And how many bytes each key keeps there.
--
--   fq:packs            zset    every pack, by when its last job's retention began
--   fq:key:KEY:spans    zset    "LAST FIRST PACK", at score 0: a pack has some of the key's ids from FIRST to LAST
--   fq:uses:FILE        set     the jobs and batches that have named a file of the store, or 'gone'
--   fq:stored           hash    by key, the bytes of its holds and its jobs' files. A job's are its field `stored`
--   fq:holds            hash    by the name of an upload or the id of a request, "KEY BYTES"
--   fq:holds:due        zset    those names, by when to look at what is really stored
--
-- A deleted job is hidden first. Its record goes after its files, so that a failure half way is made up for.

local function held(name)
  local key, bytes = string.match(call('HGET', 'fq:holds', name) or '', '(.+) (%d+)')
  return tonumber(bytes) or 0, key
end

local function set_hold(name, key, bytes)
  call('HINCRBY', 'fq:stored', key, bytes - held(name))
  if bytes > 0 then return call('HSET', 'fq:holds', name, string.format('%s %.0f', key, bytes)) end
  call('HDEL', 'fq:holds', name)
  call('ZREM', 'fq:holds:due', name)
end

local function release_hold(name)
  local _, key = held(name)
  if key then set_hold(name, key, 0) end
end

local function room_for(name, key, limit) return limit - (call('HGET', 'fq:stored', key) or 0) + held(name) end

-- For a job that is being submitted, in place of its request's hold. Gives whether there was room.
function store_bytes(id, key, bytes, limit)
  if bytes > room_for(id, key, limit) then return false end
  release_hold(id)
  call('HINCRBY', 'fq:stored', key, bytes)
  call('HSET', job(id), 'stored', bytes)
  return true
end

-- Gives the bytes that are held, or nothing if there is no room.
function operations.hold_bytes()
  local key, name, bytes, ahead, limit = take(), take(), tonumber(take()), take(), take()
  local span, instead_of, once = take(), take(), take()
  local room = room_for(name, key, limit) + held(instead_of)
  -- A request that is sent again must get as far as its first job.
  local first = once ~= '' and string.match(call('GET', 'fq:once:' .. once) or '', '^%w+')
  if first then room = room + (fields(first, 'stored') or 0) end
  if bytes > math.max(room, (held(name))) then return end
  bytes = math.max(math.min(bytes + ahead, room), (held(name)))
  release_hold(instead_of)
  set_hold(name, key, bytes)
  if bytes > 0 then call('ZADD', 'fq:holds:due', now + span, name) end
  return bytes
end

function operations.release_bytes() release_hold(take()) end

function operations.due_holds() return due('fq:holds:due') end

-- The store has `bytes` under the name. A hold that has been renewed since it was due stays as it is.
function operations.settle_hold()
  local name, bytes, span = take(), tonumber(take()), take()
  local _, key = held(name)
  if not key or tonumber(call('ZSCORE', 'fq:holds:due', name)) > now then return end
  call('ZADD', 'fq:holds:due', now + span, name)
  set_hold(name, key, bytes)
end

local function release_once(id, how)
  local once = fields(id, 'once')
  if not once or string.sub(call('GET', 'fq:once:' .. once) or '', 1, #id) ~= id then return end
  if how == 'archived' then call('APPEND', 'fq:once:' .. once, ' ') else call('DEL', 'fq:once:' .. once) end
end

local function awaits_delivery(id)
  local its_delivery = fields(id, 'delivery')
  return its_delivery and of_delivery(its_delivery, 'status') == 'pending'
end

local function drop_job(id)
  local key, bytes = fields(id, 'key', 'bytes')
  call('ZREM', 'fq:ended', id)
  call('ZREM', index_of(key or OPERATOR, 'jobs'), id)
  call('DECRBY', 'fq:ended:bytes', bytes or 0)
  call('DEL', job(id))
end

-- Gives its record if it can go now.
local function hide(id)
  cancel(id)
  call('ZREM', index_of(fields(id, 'key') or OPERATOR, 'jobs'), id)
  call('HSET', job(id), 'deleted', 1)
  release_once(id)
  if awaits_delivery(id) then
    call('ZREM', 'fq:ended', id)
    return {}
  end
  call('ZADD', 'fq:ended', 0, id)
  local its_delivery = fields(id, 'delivery')
  if its_delivery then drop_delivery(its_delivery) end
  return call('HGETALL', job(id))
end

-- Gives nothing if the job is not in Redis.
function operations.hide()
  local id = take()
  if call('EXISTS', job(id)) == 1 then return hide(id) end
end

function operations.drop_hidden()
  while more() do
    local id = take()
    local deleted, key, stored = fields(id, 'deleted', 'key', 'stored')
    if deleted and stored then call('HINCRBY', 'fq:stored', key, -stored) end
    if deleted then drop_job(id) end
  end
end

-- Removes the batches and deliveries that have had their time, and hides such jobs.
-- Gives those jobs' ids and records, the packs that have had their time, and whether more is due.
function operations.retire()
  local before, limit, hidden = math.max(0, now - take()), tonumber(take()), {}
  local function old(index) return call('ZRANGEBYSCORE', index, '-inf', before, 'LIMIT', 0, limit) end
  local jobs, batches, ended_deliveries = old('fq:ended'), old('fq:batches:ended'), old('fq:deliveries:ended')
  for _, id in ipairs(jobs) do
    local v, deleted = fields(id, 'v', 'deleted')
    if tonumber(v) > FORMAT or (awaits_delivery(id) and not deleted) then
      call('ZADD', 'fq:ended', now, id)
    else
      hidden[#hidden + 1] = {id, hide(id)}
    end
  end
  for _, id in ipairs(batches) do
    call('ZREM', 'fq:batches:ended', id)
    call('ZREM', index_of(about(id, 'key') or OPERATOR, 'batches'), id)
    call('DEL', batch(id), batch(id) .. ':events')
  end
  for _, id in ipairs(ended_deliveries) do drop_delivery(id) end
  return {hidden, old('fq:packs'), math.max(#jobs, #batches, #ended_deliveries) == limit and 1 or 0}
end

-- While finished jobs are over their budget, gives the oldest: id, start of retention and record.
function operations.over_budget()
  local budget, room, limit, oldest = tonumber(take()), tonumber(take()), take(), {}
  if tonumber(call('GET', 'fq:ended:bytes') or 0) <= budget then return oldest end
  local found = call('ZRANGEBYSCORE', 'fq:ended', '(0', '+inf', 'WITHSCORES', 'LIMIT', 0, limit)
  for i = 1, #found, 2 do
    oldest[#oldest + 1] = {found[i], found[i + 1], call('HGETALL', job(found[i]))}
    room = room - fields(found[i], 'bytes')
    if room <= 0 then break end
  end
  return oldest
end

-- The pack is in the store. Gives whether it counts, which it does not if one of its jobs has gone meanwhile.
-- Only once, since by a second time the pack may have been restored, and its file removed.
operations.archive = only_once(function()
  local pack, key, since, spans, ids = take(), take(), take(), cjson.decode(take()), cjson.decode(take())
  for _, id in ipairs(ids) do
    local status, deleted = fields(id, 'status', 'deleted')
    if deleted or not status then return 0 end
  end
  for _, id in ipairs(ids) do
    release_once(id, 'archived')
    drop_job(id)
  end
  for _, span in ipairs(spans) do call('ZADD', 'fq:key:' .. key .. ':spans', 0, span) end
  call('ZADD', 'fq:packs', since, pack)
  return 1
end)

-- Brings a pack's jobs back, which is how they come to be deleted like any other.
function operations.restore()
  local pack, key, spans = take(), take(), cjson.decode(take())
  if call('ZREM', 'fq:packs', pack) == 0 then return end
  for _, span in ipairs(spans) do call('ZREM', 'fq:key:' .. key .. ':spans', span) end
  while more() do
    local id, since = take(), take()
    call('HSET', job(id), unpack(cjson.decode(take())))
    call('ZADD', index_of(key, 'jobs'), 0, id)
    retain(id, since)
  end
end

-- What ended under a release that had no retention starts its time now. Gives the ids and specs of the unfinished.
function operations.adopt()
  local unfinished = {}
  while more() do
    local id = take()
    if call('HEXISTS', batch(id), 'finished') == 1 then call('ZADD', 'fq:batches:ended', 'NX', now, id) end
    local finished, bytes, deleted, spec = fields(id, 'finished', 'bytes', 'deleted', 'spec')
    if finished and not (bytes or deleted) then retain(id, now) end
    spec = spec or about(id, 'plan')
    if spec and not finished then unfinished[#unfinished + 1] = {id, spec} end
  end
  return unfinished
end

-- Gives whether the file is still to be had.
function operations.use_file()
  local uses, user = 'fq:uses:' .. take(), take()
  if call('SISMEMBER', uses, 'gone') == 1 then return 0 end
  call('SADD', uses, user)
  return 1
end

-- Gives whether the file may be removed, which it may not if it has gained a user since they were counted.
function operations.condemn_file()
  local uses, counted = 'fq:uses:' .. take(), tonumber(take())
  if call('SISMEMBER', uses, 'gone') == 0 and call('SCARD', uses) ~= counted then return 0 end
  call('DEL', uses)
  call('SADD', uses, 'gone')
  call('EXPIRE', uses, 600)
  return 1
end
