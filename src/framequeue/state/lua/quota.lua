-- How many bytes each key keeps in the store.
--
--   fq:stored            hash  by key, the bytes of its reservations and its jobs' files. A job's are its field `stored`
--   fq:reservations      hash  by the name of an upload or the id of a request, "KEY BYTES"
--   fq:reservations:due  zset  those names, by when to look at what is really stored

local function reserved(name)
  local key, bytes = string.match(call('HGET', 'fq:reservations', name) or '', '(.+) (%d+)')
  return tonumber(bytes) or 0, key
end

local function reserve(name, key, bytes)
  call('HINCRBY', 'fq:stored', key, bytes - reserved(name))
  if bytes > 0 then return call('HSET', 'fq:reservations', name, string.format('%s %.0f', key, bytes)) end
  call('HDEL', 'fq:reservations', name)
  call('ZREM', 'fq:reservations:due', name)
end

local function release(name)
  local _, key = reserved(name)
  if key then reserve(name, key, 0) end
end

local function room_for(name, key, limit) return limit - (call('HGET', 'fq:stored', key) or 0) + reserved(name) end

-- Counts a new job's files in place of its request's reservation. Returns whether there was room.
local function charge_job(new)
  if new.stored_bytes > room_for(new.id, new.key, new.max_stored_bytes) then return false end
  release(new.id)
  call('HINCRBY', 'fq:stored', new.key, new.stored_bytes)
  call('HSET', job(new.id), 'stored', new.stored_bytes)
  return true
end

-- Returns the bytes that are reserved, or nothing if there is no room.
function operations.reserve_bytes(args)
  local room, before = room_for(args.name, args.key, args.limit) + reserved(args.instead_of), reserved(args.name)
  -- A request that is sent again must get as far as its first job.
  local first = args.idempotency_key ~= '' and call('GET', 'fq:once:' .. args.idempotency_key)
  if first then room = room + (job_fields(string.match(first, '^%w+'), 'stored') or 0) end
  if args.size > math.max(room, before) then return end
  local bytes = math.max(math.min(args.size + args.ahead, room), before)
  release(args.instead_of)
  reserve(args.name, args.key, bytes)
  if bytes > 0 then call('ZADD', 'fq:reservations:due', now + args.lasts, args.name) end
  return bytes
end

function operations.release_bytes(args) release(args.name) end

function operations.due_reservations() return due('fq:reservations:due') end

-- A reservation that has been renewed since it was due stays as it is.
function operations.correct_reservation(args)
  local _, key = reserved(args.name)
  if not key or tonumber(call('ZSCORE', 'fq:reservations:due', args.name)) > now then return end
  call('ZADD', 'fq:reservations:due', now + args.lasts, args.name)
  reserve(args.name, key, args.size)
end

return {charge_job = charge_job}
