-- Which jobs a worker gets. Keys take turns by cost, for live work and for bulk work apart. A key's batches and its
-- bulk jobs take turns within its share.
--
--   fq:turns:MODEL      string  JSON: the debts of the keys for `live` and `bulk` work, and of each key's `lanes`; and
--                               by how much live work bulk work has been `overtaken`
--   fq:claimed:CLAIMER  string  the number of its last claim that got jobs, and their ids
--   fq:pieces:ID        hash    the results of an unfinished job's segments, by number, and its `timings`
--
-- A debt is how far one has been served ahead of the others. Whoever has the least goes next, and a newcomer first.

local queues, jobs, holds = import('queues'), import('jobs'), import('attempts').holds

local CLAIM_MEMORY_SECONDS = 86400
local NO_DEBT = -1

local function load_turns(model)
  local saved = call('GET', 'fq:turns:' .. model)
  return saved and cjson.decode(saved) or {live = {}, bulk = {}, lanes = {}, overtaken = 0}
end

local function save_turns(model, turns) call('SET', 'fq:turns:' .. model, cjson.encode(turns)) end

local function read_head(line)
  local head = call('ZRANGE', line.pending, 0, 0, 'WITHSCORES')
  line.id, line.created = head[1], tonumber(head[2])
end

-- Returns the live lines and the bulk lines that have jobs, less those that are to be skipped.
local function waiting_lines(queue_names, skipped_lines, skipped_keys)
  local live, bulk = {}, {}
  for _, queue in ipairs(queue_names) do
    for _, name in ipairs(queues.lines(queue)) do
      local line = {name = name, pending = queues.pending(queue, name)}
      read_head(line)
      if line.id then
        line.lane, line.key = queues.owner_of(name)
        local is_skipped = skipped_lines[name] or skipped_keys[line.key]
        if not is_skipped then table.insert(line.lane == 'live' and live or bulk, line) end
      elseif string.find(name, ':', 1, true) then
        queues.close(queue, name)
      end
    end
  end
  return live, bulk
end

local function key_debts(turns, line) return line.lane == 'live' and turns.live or turns.bulk end

local function lane_debts(turns, line)
  turns.lanes[line.key] = turns.lanes[line.key] or {}
  return turns.lanes[line.key]
end

local function goes_before(turns, a, b)
  local by = a.key ~= b.key and 'key' or a.lane ~= b.lane and 'lane'
  if not by then return a.created < b.created end
  local debts = (by == 'key' and key_debts or lane_debts)(turns, a)
  local first, second = debts[a[by]] or NO_DEBT, debts[b[by]] or NO_DEBT
  return first < second or (first == second and a[by] < b[by])
end

local function next_in_turn(turns, lines)
  local first
  for _, line in ipairs(lines) do
    if line.id and (not first or goes_before(turns, line, first)) then first = line end
  end
  return first
end

-- For the one whose turn it is. Whoever owes less has nothing to do, and saves up no turns.
local function settle(debts, name, cost)
  local paid = debts[name] or 0
  for other, debt in pairs(debts) do debts[other] = debt >= paid and debt - paid or nil end
  debts[name] = cost
end

local function add_debt(debts, name, cost) debts[name] = (debts[name] or 0) + cost end

local function charge(how, turns, line, cost)
  how(key_debts(turns, line), line.key, cost)
  if line.lane ~= 'live' then how(lane_debts(turns, line), line.lane, cost) end
end

-- A job that must run alone costs the whole window; any other half of it at most, so that the next can be decoded.
local function read_job(id, window)
  local whole_cost, alone, deadline, task, spec, created, v, key =
    job_fields(id, 'cost', 'alone', 'deadline', 'task', 'spec', 'created', 'v', 'key')
  local cost = alone and window or math.min(whole_cost, math.ceil(window / 2))
  return {id = id, whole_cost = tonumber(whole_cost), cost = cost, alone = alone, deadline = tonumber(deadline),
    task = task, spec = spec, created = created, v = tonumber(v), key = key}
end

local function as_claim(found, line)
  return {id = found.id, cost = found.cost, task = found.task, spec = found.spec, lane = line.lane, line = line.name,
    key = found.key or line.key, waited = (now - found.created) / 1e6}
end

-- Takes jobs, in turn, while their cost fits in `room`. Live jobs may use `spare` as well, so that a worker that is
-- full of bulk work still takes them. Returns them, and the room that the next one needs (0 if there is none).
local function claim_in_turn(turns, live_lines, bulk_lines, args)
  local claims, needed, room, spare = {}, 0, args.room, args.spare

  -- Whether the job has left the queue.
  local function claim(line, bulk_waits)
    local id, found = line.id, read_job(line.id, args.window)
    if found.v > FORMAT then
      local fault = failure('newer_format', 'a newer framequeue made this job; upgrade the workers')
      jobs.finish(id, 'failed', 'error', fault)
    elseif found.deadline and found.deadline <= now then
      jobs.expire(id)
    elseif found.cost > room + (line.lane == 'live' and not found.alone and spare or 0) then
      needed = found.cost
      return false
    else
      room = room - found.cost
      if found.alone then spare = 0 end
      turns.overtaken = line.lane == 'live' and turns.overtaken + (bulk_waits and found.cost or 0) or 0
      charge(settle, turns, line, found.whole_cost)
      call('ZREM', line.pending, id)
      if found.deadline then call('ZREM', 'fq:deadlines', id) end
      call('ZADD', 'fq:leases', now + LEASE, id)
      call('HSET', job(id), 'status', 'running', 'token', args.token, 'started', now)
      call('HINCRBY', job(id), 'attempts', 1)
      claims[#claims + 1] = as_claim(found, line)
    end
    read_head(line)
    return true
  end

  repeat
    local live, bulk = next_in_turn(turns, live_lines), next_in_turn(turns, bulk_lines)
    local bulk_first = bulk and (turns.overtaken >= LIVE_PER_BULK or not live)
    needed = 0
    -- A worker with room to spare is doing bulk work already, so a live job need not wait behind more of it.
    local moved = (bulk_first and claim(bulk)) or (live and (not bulk_first or spare > 0) and claim(live, bulk))
  until not moved
  return claims, needed
end

local function claim_again(ids, args)
  local claims = {}
  for id in string.gmatch(ids, '%S+') do
    if holds(id, args.token) then
      local line = {name = select(2, queues.position_of(id))}
      line.lane, line.key = queues.owner_of(line.name)
      call('ZADD', 'fq:leases', now + LEASE, id)
      claims[#claims + 1] = as_claim(read_job(id, args.window), line)
    end
  end
  return claims
end

-- Claims from a model's queue and that of the worker's hardware. A claim that has had jobs is `used_up`: it gets the
-- same ones when it comes again, and no others.
function operations.claim(args)
  local model, own, claimer = args.model, args.hardware_queue, 'fq:claimed:' .. args.claimer
  local last, last_ids = string.match(call('GET', claimer) or '0', '(%d+)(.*)')
  if args.number <= tonumber(last) then
    return {claims = claim_again(last_ids, args), room_needed = 1, asleep = {}, used_up = true}
  elseif args.weights ~= '' and (call('HGET', 'fq:weights', model) or args.weights) ~= args.weights then
    return {claims = {}, room_needed = 0, asleep = {}, used_up = false}
  end

  local names = {model, own ~= model and call('SISMEMBER', 'fq:models', own) == 1 and own or nil}
  local live, bulk = waiting_lines(names, args.skipped_lines, args.skipped_keys)
  local turns, ids = load_turns(model), {args.number}
  local claims, needed = claim_in_turn(turns, live, bulk, args)
  if #claims > 0 then
    for i, claim in ipairs(claims) do ids[i + 1] = claim.id end
    call('SET', claimer, table.concat(ids, ' '), 'EX', CLAIM_MEMORY_SECONDS)
    save_turns(model, turns)
  end
  -- No wake-up for lines that were skipped, or this worker would wake itself without end.
  local asleep = queues.asleep(needed > 0 and names or {})
  return {claims = claims, room_needed = needed, asleep = asleep, used_up = #claims > 0}
end

-- Keeps segments' results for the job's next attempt, and charges their cost to its batch and its key.
function operations.save_pieces(args)
  local id, pieces, added = args.id, 'fq:pieces:' .. args.id, 0
  if not holds(id, args.token) then return 'stop' end
  call('HSET', pieces, 'timings', args.timings)
  for part, result in pairs(args.results) do added = added + call('HSET', pieces, part, result) end
  call('HDEL', job(id), 'losses', 'retries', 'outages')  -- A job that moves on is not one that keeps failing.
  local queue, name, model = queues.position_of(id, 'model')
  if not queues.is_open(queue, name) then return 'stop' end

  local turns, line = load_turns(model), {created = 0}
  line.lane, line.key = queues.owner_of(name)
  local live, bulk = waiting_lines({model, queue ~= model and queue or nil}, {}, {})
  local next_line = next_in_turn(turns, bulk)
  local function is_behind() return next_line and goes_before(turns, next_line, line) end
  if added > 0 then
    charge(is_behind() and add_debt or settle, turns, line, args.cost)
    save_turns(model, turns)
  end
  return (is_behind() or #live > 0) and 'share' or 'go'
end
