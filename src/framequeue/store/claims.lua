-- Which jobs a worker gets. Keys take turns by cost, for live work and for bulk work apart. A key's batches and its
-- bulk jobs take turns within its share.
--
--   fq:turns:MODEL      string  JSON: the debts of the keys for `live` and `bulk` work, and of each key's `lanes`; and
--                               by how much live work bulk work has been `overtaken`
--   fq:claimed:CLAIMER  string  the number of its last claim that got jobs, and their ids
--
-- A debt is how far one has been served ahead of the others. Whoever has the least goes next, and a newcomer first.

local CLAIM_MEMORY_SECONDS = 86400
local NO_DEBT = -1

local function load_turns(model)
  local saved = call('GET', 'fq:turns:' .. model)
  return saved and cjson.decode(saved) or {live = {}, bulk = {}, lanes = {}, overtaken = 0}
end

local function save_turns(model, turns) call('SET', 'fq:turns:' .. model, cjson.encode(turns)) end

-- Gives a line's lane and key.
local function owner_of(line)
  if line == 'live' or line == 'bulk' then return line, OPERATOR end
  local lane, key = string.match(line, '^(%a+):([^:]+)')
  return lane or line, key or call('HGET', 'fq:batch:' .. line, 'key') or OPERATOR
end

local function read_head(line)
  local head = call('ZRANGE', line.pending, 0, 0, 'WITHSCORES')
  line.id, line.created = head[1], tonumber(head[2])
end

-- Gives the lines that have jobs, live and bulk, less the lines and keys that are to be passed over.
local function waiting_lines(queues, passed_lines, passed_keys)
  local live, bulk = {}, {}
  for _, queue in ipairs(queues) do
    for _, name in ipairs(lines_of(queue)) do
      local line = {name = name, queue = queue, pending = pending(queue, name)}
      read_head(line)
      if line.id then
        line.lane, line.key = owner_of(name)
        local is_passed = passed_lines[name] or passed_keys[line.key]
        if not is_passed then table.insert(line.lane == 'live' and live or bulk, line) end
      elseif string.find(name, ':', 1, true) then
        call('ZREM', lanes(queue), name)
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
  local due
  for _, line in ipairs(lines) do
    if line.id and (not due or goes_before(turns, line, due)) then due = line end
  end
  return due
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
    fields(id, 'cost', 'alone', 'deadline', 'task', 'spec', 'created', 'v', 'key')
  local cost = alone and window or math.min(whole_cost, math.ceil(window / 2))
  return {id = id, whole_cost = tonumber(whole_cost), cost = cost, alone = alone, deadline = tonumber(deadline),
    task = task, spec = spec, created = created, v = tonumber(v), key = key}
end

local function as_claim(found, line)
  local waited, key = now - found.created, found.key or line.key
  return {found.id, found.cost, found.task, found.spec, line.lane, waited, line.name, key}
end

-- Takes jobs, in turn, while their cost fits in `room`. Live jobs may use `spare` as well, so that a worker that is
-- full of bulk work still takes them. Gives them, and the room that the next one needs (0 if there is none).
local function claim_in_turn(turns, live_lines, bulk_lines, token, lease, room, window, spare)
  local jobs, needed = {}, 0

  -- Whether the job has left the queue.
  local function claim(line, bulk_waits)
    local id, found = line.id, read_job(line.id, window)
    if found.v > FORMAT then
      finish(id, 'failed', 'error', failure('newer_format', 'a newer framequeue made this job; upgrade the workers'))
    elseif found.deadline and found.deadline <= now then
      expire(id)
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
      call('ZADD', 'fq:leases', now + lease, id)
      call('HSET', job(id), 'status', 'running', 'token', token, 'started', now)
      call('HINCRBY', job(id), 'attempts', 1)
      jobs[#jobs + 1] = as_claim(found, line)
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
  return jobs, needed
end

local function claim_again(ids, token, lease, window)
  local jobs = {}
  for id in string.gmatch(ids, '%S+') do
    if holds(id, token) then
      local line = {name = select(2, place_of(id))}
      line.lane, line.key = owner_of(line.name)
      call('ZADD', 'fq:leases', now + lease, id)
      jobs[#jobs + 1] = as_claim(read_job(id, window), line)
    end
  end
  return jobs
end

local function set_of(words)
  local set = {}
  for word in string.gmatch(words, '%S+') do set[word] = true end
  return set
end

-- Claims from a model's queue and that of the worker's hardware. A claim that has had jobs gets the same ones when it
-- comes again, and no others. Gives the jobs, the room that the next one needs, the queues for which another worker
-- should be woken, and whether the claim's number and token are used up.
function operations.claim()
  local model, claimer, number, token, lease = take(), 'fq:claimed:' .. take(), tonumber(take()), take(), take()
  local room, window, spare = tonumber(take()), tonumber(take()), tonumber(take())
  local own, weights, passed_lines, passed_keys = take(), take(), set_of(take()), set_of(take())
  local last, last_ids = string.match(call('GET', claimer) or '0', '(%d+)(.*)')
  if number <= tonumber(last) then return {claim_again(last_ids, token, lease, window), 1, {}, 1} end
  if weights ~= '' and (call('HGET', 'fq:weights', model) or weights) ~= weights then return {{}, 0, {}, 0} end

  local queues = {model, own ~= model and call('SISMEMBER', 'fq:models', own) == 1 and own or nil}
  local live, bulk = waiting_lines(queues, passed_lines, passed_keys)
  local turns, ids, asleep = load_turns(model), {number}, {}
  local jobs, needed = claim_in_turn(turns, live, bulk, token, lease, room, window, spare)
  if #jobs > 0 then
    for i, claim in ipairs(jobs) do ids[i + 1] = claim[1] end
    call('SET', claimer, table.concat(ids, ' '), 'EX', CLAIM_MEMORY_SECONDS)
    save_turns(model, turns)
  end
  -- Not for lines that were passed over, or this worker would wake itself without end.
  for _, queue in ipairs(needed > 0 and queues or {}) do
    if needs_waking(queue) then asleep[#asleep + 1] = queue end
  end
  return {jobs, needed, asleep, #jobs > 0 and 1 or 0}
end

-- Keeps segments' results for the job's next attempt, and charges their cost to its batch and its key.
-- Says whether the worker should 'stop' for a pause, 'share' with jobs that are due first, or 'go' on.
function operations.save_pieces()
  local id, token, cost, timings, added = take(), take(), tonumber(take()), take(), 0
  if not holds(id, token) then return 'stop' end
  call('HSET', pieces(id), 'timings', timings)
  while more() do added = added + call('HSET', pieces(id), take(), take()) end
  call('HDEL', job(id), 'losses', 'retries', 'outages')  -- A job that moves on is not one that keeps failing.
  local model, name = place_of(id)
  if not call('ZSCORE', lanes(model), name) then return 'stop' end

  local turns, line = load_turns(model), {created = 0}
  line.lane, line.key = owner_of(name)
  local live, bulk = waiting_lines({model}, {}, {})
  local due = next_in_turn(turns, bulk)
  local function is_behind() return due and goes_before(turns, due, line) end
  if added > 0 then
    charge(is_behind() and add_debt or settle, turns, line, cost)
    save_turns(model, turns)
  end
  return (is_behind() or #live > 0) and 'share' or 'go'
end
