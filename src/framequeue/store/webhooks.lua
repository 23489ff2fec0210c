-- Every change to a webhook's delivery. A receiver is one key's address without its query.
--
--   fq:delivery:ID                 hash    the record; `v` is its format, and try:N its Nth try
--   fq:receiver:R                  zset    a receiver's pending deliveries, by when each is due or its lease ends
--   fq:receiver:R:rest             string  until when it is left alone
--   fq:key:KEY:receivers           zset    those with deliveries pending, by when the first may be sent
--   fq:receivers:SERVER            set     the ones among them that share a scheme, host and port
--   fq:receivers                   zset    where 0.4.0 put every key's receivers; each exchange empties it
--   fq:deliveries:keys             zset    the keys with deliveries pending, by when the first may be sent
--   fq:sender:NAME                 list    the token of a sender's last exchange that took deliveries, and their ids
--   fq:key:KEY:deliveries:STATUS   zset    ids, at score 0: ids sort by age
--   fq:deliveries:ended            zset    delivered or failed, by when
--   fq:deliveries:counts           hash    how many are pending, and tries by outcome
--   fq:key:KEY:secrets             zset    signing secrets, by when they stop being used
--   fq:deliveries                  channel says that a delivery is due

local KEPT_TRIES, KEPT_DELIVERED, KEPT_SECRETS = 20, 100000, 5
local RECEIVERS_A_SERVER = 16
local KEY_SHARE = 0.75  -- Of the open requests that other keys leave.

local function delivery(id) return 'fq:delivery:' .. id end
local function waiting(receiver) return 'fq:receiver:' .. receiver end
local function receivers(key) return 'fq:key:' .. key .. ':receivers' end
local function deliveries(key, status) return 'fq:key:' .. key .. ':deliveries:' .. status end
local function secrets(key) return 'fq:key:' .. key .. ':secrets' end
local function of_delivery(id, ...) return unpack(call('HMGET', delivery(id), ...)) end
local function short_hash(text) return string.sub(redis.sha1hex(text), 1, 18) end

-- For an operation that cannot tell from its records that it has run. Its first argument names the call, and the same
-- call again only gets the same reply.
local function only_once(operate)
  return function()
    local name = take()
    return first_reply(name) or keep_reply(name, operate())
  end
end

-- A server that is given a path for each job must not get a connection for each, so its further paths share a queue.
local function receiver_of(key, url)
  local server = short_hash(key .. ' ' .. string.match(url, '^%w+://[^/?#]*'))
  local receiver, known = server .. ':' .. short_hash(string.match(url, '^[^?#]*')), 'fq:receivers:' .. server
  if call('SISMEMBER', known, receiver) == 0 and call('SCARD', known) >= RECEIVERS_A_SERVER then return server end
  call('SADD', known, receiver)
  return receiver
end

local function soonest(index) return call('ZRANGE', index, 0, 0, 'WITHSCORES')[2] end
local function after_rest(receiver, moment) return math.max(moment, call('GET', waiting(receiver) .. ':rest') or 0) end

local function reschedule(key, receiver)
  local first = soonest(waiting(receiver))
  if first then
    call('ZADD', receivers(key), after_rest(receiver, first), receiver)
  else
    call('ZREM', receivers(key), receiver)
    call('SREM', 'fq:receivers:' .. string.match(receiver, '^%x+'), receiver)
  end
  first = soonest(receivers(key))
  if first then call('ZADD', 'fq:deliveries:keys', first, key) else call('ZREM', 'fq:deliveries:keys', key) end
end

local function adopt_receivers()
  for _, receiver in ipairs(call('ZRANGE', 'fq:receivers', 0, SWEEP_LIMIT)) do
    call('ZREM', 'fq:receivers', receiver)
    local id = call('ZRANGE', waiting(receiver), 0, 0)[1]
    if id then reschedule(of_delivery(id, 'key'), receiver) end
  end
end

local function leave_status(id)
  local key, status, receiver = of_delivery(id, 'key', 'status', 'receiver')
  if not status then return end
  call('ZREM', deliveries(key, status), id)
  if status ~= 'pending' then return call('ZREM', 'fq:deliveries:ended', id) end
  call('ZREM', waiting(receiver), id)
  call('HINCRBY', 'fq:deliveries:counts', 'pending', -1)
  call('HDEL', delivery(id), 'token')
  reschedule(key, receiver)
end

local function drop_delivery(id)
  leave_status(id)
  call('DEL', delivery(id))
end

-- Its days of retries start now.
local function make_due(id)
  leave_status(id)
  local key, url = of_delivery(id, 'key', 'url')
  local receiver = receiver_of(key, url)
  call('HSET', delivery(id), 'status', 'pending', 'receiver', receiver, 'since', now, 'failures', 0)
  call('ZADD', deliveries(key, 'pending'), 0, id)
  call('ZADD', waiting(receiver), now, id)
  call('HINCRBY', 'fq:deliveries:counts', 'pending', 1)
  reschedule(key, receiver)
  news['fq:deliveries'] = true
  return receiver
end

function deliver(key, url, event, subject, batch_as_it_is)
  local id = string.format('msg_%014x', now) .. short_hash(subject .. event)
  call('HSET', delivery(id), 'v', FORMAT, 'key', key, 'url', url, 'type', event, 'subject', subject, 'created', now)
  if batch_as_it_is then call('HSET', delivery(id), 'batch', batch_as_it_is) end
  make_due(id)
  return id
end

local function conclude(id, status)
  leave_status(id)
  local key, subject = of_delivery(id, 'key', 'subject')
  call('HSET', delivery(id), 'status', status)
  if status == 'failed' then call('HSET', delivery(id), 'failed', now) end
  call('ZADD', deliveries(key, status), 0, id)
  call('ZADD', 'fq:deliveries:ended', now, id)
  -- A job that was deleted meanwhile has stayed only for this.
  if fields(subject, 'deleted') then call('ZADD', 'fq:ended', 0, subject) end
  if status == 'delivered' and call('ZCARD', deliveries(key, status)) > KEPT_DELIVERED then
    drop_delivery(call('ZRANGE', deliveries(key, status), 0, 0)[1])
  end
end

local function rest(receiver, length)
  call('SET', waiting(receiver) .. ':rest', now + length, 'PX', math.ceil(length / 1000))
end

-- A receiver that is down gets few tries, so those in line behind a failed one run out of time with it.
local function fail_overdue(receiver, patience)
  for _, id in ipairs(call('ZRANGEBYSCORE', waiting(receiver), '-inf', now, 'LIMIT', 0, SWEEP_LIMIT)) do
    if of_delivery(id, 'since') + patience > now then return end
    conclude(id, 'failed')
  end
end

-- `delay` is the back-off, which ends at the last moment of `patience`; `asked` is the receiver's Retry-After.
local function note_try(patience, id, token, outcome, entry, delay, asked, receiver_rest)
  local key, status, holder, noted, receiver, since =
    of_delivery(id, 'key', 'status', 'token', 'noted', 'receiver', 'since')
  if status ~= 'pending' or noted == token or (holder ~= token and outcome ~= 'delivered') then return end
  local count = call('HINCRBY', delivery(id), 'tries', 1)
  call('HSET', delivery(id), 'try:' .. count, entry, 'noted', token)
  call('HDEL', delivery(id), 'token', 'try:' .. (count - KEPT_TRIES))
  call('HINCRBY', 'fq:deliveries:counts', outcome, 1)
  if outcome == 'delivered' then return conclude(id, outcome) end
  if outcome == 'hopeless' or since + patience <= now then
    conclude(id, 'failed')
  else
    call('HINCRBY', delivery(id), 'failures', 1)
    call('HSET', delivery(id), 'failed', now)
    call('ZADD', waiting(receiver), math.max(now + asked, math.min(now + delay, since + patience)), id)
  end
  if outcome == 'unanswered' then fail_overdue(receiver, patience) end
  if tonumber(receiver_rest) > 0 then rest(receiver, receiver_rest) end
  reschedule(key, receiver)
end

local function live_secrets(key) return call('ZREVRANGEBYSCORE', secrets(key), '+inf', now) end

local function take_counts()
  local counts = {}
  for _ = 1, take() do
    local name = take()
    counts[name] = tonumber(take())
  end
  return counts
end

-- Keys go in turn, from the one with the fewest requests `open`. A request cannot be taken back, so none gets all
-- of the room, and one that has nothing open always gets some. Calls `lease_out` with each delivery and its receiver.
local function choose_deliveries(room, open, rooms, first_room, lease_out)
  local keys, full = due('fq:deliveries:keys'), 0
  table.sort(keys, function(one, other) return (open[one] or 0) < (open[other] or 0) end)
  for _, left in pairs(rooms) do
    if left == 0 then full = full + 1 end
  end
  for _, key in ipairs(keys) do
    local held = open[key] or 0
    local share = math.min(room, math.max(math.floor(KEY_SHARE * (room + held)), 1) - held)
    local waiting_receivers = share > 0 and call('ZRANGEBYSCORE', receivers(key), '-inf', now, 'LIMIT', 0, full + share)
    for _, receiver in ipairs(waiting_receivers or {}) do
      local count = math.min(rooms[receiver] or first_room, share)
      if count > 0 then
        for _, id in ipairs(call('ZRANGEBYSCORE', waiting(receiver), '-inf', now, 'LIMIT', 0, count)) do
          lease_out(id, receiver)
          share, room = share - 1, room - 1
        end
        reschedule(key, receiver)
      end
    end
  end
end

-- Notes the tries that have ended, then takes what is due: up to `room` in all, and for each receiver the room
-- that is given for it, or else `first_room`. Gives each delivery's id, record, job and secrets.
-- The same token again gives what it took the first time.
function operations.exchange_deliveries()
  local last_exchange, token, lease, patience = 'fq:sender:' .. take(), take(), take(), take()
  local room, first_room, taken, ids = tonumber(take()), tonumber(take()), {}, {}
  for _ = 1, take() do note_try(patience, take(), take(), take(), take(), take(), take(), take()) end
  adopt_receivers()

  local function lease_out(id, receiver)
    call('ZADD', waiting(receiver), now + lease, id)
    call('HSET', delivery(id), 'token', token)
    local key, subject = of_delivery(id, 'key', 'subject')
    local its_job = string.sub(subject, 1, 6) ~= 'batch_' and call('HGETALL', job(subject)) or {}
    taken[#taken + 1] = {id, call('HGETALL', delivery(id)), its_job, live_secrets(key)}
    ids[#ids + 1] = id
  end

  if call('LINDEX', last_exchange, 0) == token then
    for _, id in ipairs(call('LRANGE', last_exchange, 1, -1)) do
      local key, holder, receiver = of_delivery(id, 'key', 'token', 'receiver')
      if holder == token then
        lease_out(id, receiver)
        reschedule(key, receiver)
      end
    end
  else
    choose_deliveries(room, take_counts(), take_counts(), first_room, lease_out)
  end
  if #ids > 0 then
    call('DEL', last_exchange)
    call('RPUSH', last_exchange, token, unpack(ids))
    call('PEXPIRE', last_exchange, math.ceil(lease / 1000))
  end
  return taken
end

-- Gives each one's record, and when it is next tried.
function operations.get_deliveries()
  local found = {}
  while more() do
    local id = take()
    local receiver = of_delivery(id, 'receiver') or ''
    local own_time = call('ZSCORE', waiting(receiver), id)
    found[#found + 1] = {call('HGETALL', delivery(id)), own_time and after_rest(receiver, own_time)}
  end
  return found
end

-- Someone has mended the receiver, so its rest is over too.
local function replay(key, id)
  local receiver = make_due(id)
  call('DEL', waiting(receiver) .. ':rest')
  reschedule(key, receiver)
end

operations.replay_delivery = only_once(function()
  local key, id = take(), take()
  if of_delivery(id, 'key') ~= key then return 0 end
  replay(key, id)
  return 1
end)

-- Replays, among the next ids of one status, those that failed at or after `since`, and before `began`.
-- Gives how many, the id to go on from ('' at the end), and `began`, which is now if none is given.
operations.replay_failures = only_once(function()
  local key, status, since, began, after = take(), take(), tonumber(take()), tonumber(take()) or now, take()
  local ids, count = call('ZRANGEBYLEX', deliveries(key, status), '(' .. after, '+', 'LIMIT', 0, SWEEP_LIMIT), 0
  for _, id in ipairs(ids) do
    local failed, replayed = of_delivery(id, 'failed', 'since')
    if failed and tonumber(failed) >= since and tonumber(replayed) < began then
      replay(key, id)
      count = count + 1
    end
  end
  return {count, ids[SWEEP_LIMIT] or '', string.format('%.0f', began)}  -- As a number, JSON would round it.
end)

-- With an `overlap`, the fresh secret replaces the others after that time; with none, it is used only if there is
-- no other. Gives the secrets in use, newest first.
function operations.signing_secrets()
  local key, fresh, overlap = take(), take(), tonumber(take())
  if call('ZSCORE', secrets(key), fresh) then return live_secrets(key) end  -- The same call again.
  if overlap then
    for _, old in ipairs(live_secrets(key)) do call('ZADD', secrets(key), 'LT', now + overlap - 1, old) end
    call('ZREMRANGEBYRANK', secrets(key), 0, -KEPT_SECRETS)
  end
  if overlap or call('EXISTS', secrets(key)) == 0 then call('ZADD', secrets(key), '+inf', fresh) end
  return live_secrets(key)
end

-- Gives the counts, and for how long the most overdue delivery has been due.
function operations.delivery_backlog()
  local first = math.min(now, soonest('fq:deliveries:keys') or now, soonest('fq:receivers') or now)
  return {call('HGETALL', 'fq:deliveries:counts'), now - first}
end
