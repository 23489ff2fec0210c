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

local function migrate_receivers()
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

-- The delivery's period of retries starts again.
local function make_due(id)
  leave_status(id)
  local key, url = of_delivery(id, 'key', 'url')
  local receiver = receiver_of(key, url)
  call('HSET', delivery(id), 'status', 'pending', 'receiver', receiver, 'since', now, 'failures', 0)
  call('ZADD', deliveries(key, 'pending'), 0, id)
  call('ZADD', waiting(receiver), now, id)
  call('HINCRBY', 'fq:deliveries:counts', 'pending', 1)
  reschedule(key, receiver)
  publish('fq:deliveries')
  return receiver
end

local function add(key, url, event, subject, batch_snapshot)
  local id = string.format('msg_%014x', now) .. short_hash(subject .. event)
  call('HSET', delivery(id), 'v', FORMAT, 'key', key, 'url', url, 'type', event, 'subject', subject, 'created', now)
  if batch_snapshot then call('HSET', delivery(id), 'batch', batch_snapshot) end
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
  if job_fields(subject, 'deleted') then call('ZADD', 'fq:ended', 0, subject) end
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

-- The back-off ends at the last moment of `patience`, unless the receiver's Retry-After is later.
local function note_try(try, patience)
  local id, outcome = try.id, try.outcome
  local key, status, holder, noted, receiver, since =
    of_delivery(id, 'key', 'status', 'token', 'noted', 'receiver', 'since')
  if status ~= 'pending' or noted == try.token or (holder ~= try.token and outcome ~= 'delivered') then return end
  local count = call('HINCRBY', delivery(id), 'tries', 1)
  call('HSET', delivery(id), 'try:' .. count, try.entry, 'noted', try.token)
  call('HDEL', delivery(id), 'token', 'try:' .. (count - KEPT_TRIES))
  call('HINCRBY', 'fq:deliveries:counts', outcome, 1)
  if outcome == 'delivered' then return conclude(id, outcome) end
  if outcome == 'hopeless' or since + patience <= now then
    conclude(id, 'failed')
  else
    call('HINCRBY', delivery(id), 'failures', 1)
    call('HSET', delivery(id), 'failed', now)
    call('ZADD', waiting(receiver), math.max(now + try.retry_after, math.min(now + try.delay, since + patience)), id)
  end
  if outcome == 'unanswered' then fail_overdue(receiver, patience) end
  if try.rest > 0 then rest(receiver, try.rest) end
  reschedule(key, receiver)
end

local function live_secrets(key) return call('ZREVRANGEBYSCORE', secrets(key), '+inf', now) end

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

-- Notes the tries that have ended, and then takes what is due. The same token again gets what it took the first time.
function operations.exchange_deliveries(args)
  local last_exchange, token, lease, taken, ids = 'fq:sender:' .. args.sender, args.token, args.lease, {}, {}
  for _, try in ipairs(args.tries) do note_try(try, args.patience) end
  migrate_receivers()

  local function lease_out(id, receiver)
    call('ZADD', waiting(receiver), now + lease, id)
    call('HSET', delivery(id), 'token', token)
    local record = read_hash(delivery(id), id)
    record.job, record.secrets = read_hash(job(record.subject), record.subject), live_secrets(record.key)
    taken[#taken + 1], ids[#ids + 1] = record, id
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
    choose_deliveries(args.room, args.open_by_key, args.room_by_receiver, args.first_room, lease_out)
  end
  if #ids > 0 then
    call('DEL', last_exchange)
    call('RPUSH', last_exchange, token, unpack(ids))
    call('PEXPIRE', last_exchange, math.ceil(lease / 1000))
  end
  return taken
end

local function read_delivery(key, id)
  local record = read_hash(delivery(id), id)
  if not record or record.key ~= key then return end
  local own_time = call('ZSCORE', waiting(record.receiver), id)
  record.next_try = own_time and after_rest(record.receiver, own_time) or nil
  return record
end

function operations.get_delivery(args) return read_delivery(args.key, args.id) end

-- Newest first. `next` is the id to go on from.
function operations.list_deliveries(args)
  local ids, records = {}, {}
  for _, status in ipairs(args.statuses) do
    for _, id in ipairs(newest_first(deliveries(args.key, status), args.after, args.limit + 1)) do ids[#ids + 1] = id end
  end
  table.sort(ids, function(one, other) return one > other end)
  for i = 1, math.min(#ids, args.limit) do records[i] = read_delivery(args.key, ids[i]) end
  return {records = records, next = ids[args.limit + 1] and ids[args.limit]}
end

-- Someone has mended the receiver, so its rest is over too.
local function replay(key, id)
  local receiver = make_due(id)
  call('DEL', waiting(receiver) .. ':rest')
  reschedule(key, receiver)
end

operations.replay_delivery = only_once(function(args)
  if of_delivery(args.id, 'key') == args.key then replay(args.key, args.id) end
  return true
end)

-- Replays, among the next ids of one status, those that failed at or after `since`, and before the replay `began`.
operations.replay_failures = only_once(function(args)
  local began, count = args.began or now, 0
  local ids = call('ZRANGEBYLEX', deliveries(args.key, args.status), '(' .. args.after, '+', 'LIMIT', 0, SWEEP_LIMIT)
  for _, id in ipairs(ids) do
    local failed, replayed = of_delivery(id, 'failed', 'since')
    if failed and tonumber(failed) >= args.since and tonumber(replayed) < began then
      replay(args.key, id)
      count = count + 1
    end
  end
  return {count = count, next = ids[SWEEP_LIMIT] or '', began = began}
end)

-- With an `overlap`, the fresh secret replaces the others after that time. With none, it is used only if there is
-- no other. Returns the secrets in use, newest first.
function operations.signing_secrets(args)
  local key, fresh, overlap = args.key, args.fresh, args.overlap
  if call('ZSCORE', secrets(key), fresh) then return live_secrets(key) end  -- The same call again.
  if overlap then
    for _, old in ipairs(live_secrets(key)) do call('ZADD', secrets(key), 'LT', now + overlap - 1, old) end
    call('ZREMRANGEBYRANK', secrets(key), 0, -KEPT_SECRETS)
  end
  if overlap or call('EXISTS', secrets(key)) == 0 then call('ZADD', secrets(key), '+inf', fresh) end
  return live_secrets(key)
end

function operations.delivery_backlog()
  local first = math.min(now, soonest('fq:deliveries:keys') or now, soonest('fq:receivers') or now)
  return {counts = read_hash('fq:deliveries:counts'), lag_seconds = (now - first) / 1e6}
end

local function is_pending(id) return of_delivery(id, 'status') == 'pending' end

return {add = add, drop = drop_delivery, is_pending = is_pending}
