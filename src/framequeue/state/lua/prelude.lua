-- All that the other Lua files share. Each of them is a module: it adds to `operations`, returns the functions that
-- others may use, and gets theirs with `import`. script.py joins the files, and defines FORMAT, IDEMPOTENCY_SECONDS,
-- LIVE_PER_BULK, OPERATOR, LEASE and BACKOFF above this one.
--
-- An operation takes one table of named arguments. It is atomic, and safe to repeat after a lost reply.
-- Times are microseconds on Redis's clock, so that the clocks of other hosts do not matter.
--
--   fq:replied:CALL  string  for a while, the reply to a call that must not act twice

local SWEEP_LIMIT = 1000
local REPLY_SECONDS = 900  -- Longer than a client goes on sending a request again.

local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]

local operations, modules, imported = {}, {}, {}
local messages = {}  -- By channel, the words to publish when the operation has ended.

local function import(name)
  imported[name] = imported[name] or modules[name]() or {}
  return imported[name]
end

local function publish(channel, word)
  messages[channel] = messages[channel] or {}
  table.insert(messages[channel], word or 'due')
end

local function job(id) return 'fq:job:' .. id end
local function batch(id) return 'fq:batch:' .. id end
local function job_fields(id, ...) return unpack(call('HMGET', job(id), ...)) end
local function batch_fields(id, ...) return unpack(call('HMGET', batch(id), ...)) end
local function index_of(key, kind) return key == OPERATOR and 'fq:' .. kind or 'fq:key:' .. key .. ':' .. kind end
local function due(index) return call('ZRANGEBYSCORE', index, '-inf', now, 'LIMIT', 0, SWEEP_LIMIT) end
local function failure(code, message) return cjson.encode({code = code, message = message}) end

local function newest_first(index, after, limit)
  return call('ZREVRANGEBYLEX', index, after == '' and '+' or '(' .. after, '-', 'LIMIT', 0, limit)
end

-- Returns a hash as a table, with `id` added, or nil if there is none.
local function read_hash(key, id)
  local flat, fields = call('HGETALL', key), {id = id}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return flat[1] and fields
end

-- Returns the named fields of a hash as a table, with `id` added.
local function read_fields(key, id, names)
  local fields = {id = id}
  for i, value in ipairs(call('HMGET', key, unpack(names))) do fields[names[i]] = value or nil end
  return fields
end

local function first_reply(name)
  local kept = call('GET', 'fq:replied:' .. name)
  return kept and cmsgpack.unpack(kept)
end

local function keep_reply(name, reply)
  call('SET', 'fq:replied:' .. name, cmsgpack.pack(reply), 'EX', REPLY_SECONDS)
  return reply
end

-- For an operation that cannot tell from its records that it has run. A repeat has the same `args.call`, and gets
-- the first reply. The operation must return a true value.
local function only_once(operate)
  return function(args) return first_reply(args.call) or keep_reply(args.call, operate(args)) end
end

local function run(module, name, arguments)
  import(module)
  local reply = operations[name](cmsgpack.unpack(arguments))
  for channel, words in pairs(messages) do call('PUBLISH', channel, table.concat(words, ' ')) end
  return cmsgpack.pack(reply or nil)
end
