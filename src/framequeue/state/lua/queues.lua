-- Where queued jobs wait. A queue is MODEL, or MODEL@HARDWARE for jobs that ask for a kind of hardware.
--
--   fq:models              set   every queue that has had a job
--   fq:pending:QUEUE:LINE  zset  the jobs of one line that are ready, by time of submission
--   fq:lanes:QUEUE         zset  the lines that may have jobs
--   fq:delayed             zset  jobs that are backing off, by when they are due
--   fq:deadlines           zset  jobs with a TTL, by when they expire
--   framequeue.QUEUE       list  Celery's wake-ups, only read here
--
-- A line is a batch's id, or PRIORITY:KEY:ORIGIN, so that jobs whose files do not come hold up no others. The lines
-- `live` and `bulk` have the operator's jobs that have no files, and the jobs that 0.4.0 queued.

local queues = {}

function queues.pending(queue, line) return 'fq:pending:' .. queue .. ':' .. line end
function queues.is_open(queue, line) return call('ZSCORE', 'fq:lanes:' .. queue, line) end
function queues.open(queue, line) call('ZADD', 'fq:lanes:' .. queue, 'NX', 0, line) end
function queues.close(queue, line) call('ZREM', 'fq:lanes:' .. queue, line) end

function queues.lines(queue)
  local lines = {'live', 'bulk'}
  for _, line in ipairs(call('ZRANGE', 'fq:lanes:' .. queue, 0, -1)) do
    if line ~= 'bulk' then lines[#lines + 1] = line end  -- 0.4.0 listed it.
  end
  return lines
end

-- Returns a line's lane ('live', 'bulk' or a batch's id) and its key.
function queues.owner_of(line)
  if line == 'live' or line == 'bulk' then return line, OPERATOR end
  local lane, key = string.match(line, '^(%a+):([^:]+)')
  return lane or line, key or batch_fields(line, 'key') or OPERATOR
end

function queues.backlog(queue)
  local count = 0
  for _, line in ipairs(queues.lines(queue)) do count = count + call('ZCARD', queues.pending(queue, line)) end
  return count
end

-- Returns those of the queues that have jobs and no wake-up.
function queues.asleep(names)
  local asleep = {}
  for _, queue in ipairs(names) do
    if call('LLEN', 'framequeue.' .. queue) == 0 and queues.backlog(queue) > 0 then asleep[#asleep + 1] = queue end
  end
  return asleep
end

-- Returns the queue and the line of a job, and then any other fields that are named.
function queues.position_of(id, ...)
  local found = call('HMGET', job(id), 'queue', 'model', 'batch', 'line', 'priority', ...)
  return found[1] or found[2], found[3] or found[4] or found[5], unpack(found, 6)
end

-- A job that comes back keeps its position.
function queues.add(id, delay)
  local queue, line, created, deadline, is_keys_line = queues.position_of(id, 'created', 'deadline', 'line')
  if delay then
    call('ZADD', 'fq:delayed', now + delay, id)
  else
    call('ZADD', queues.pending(queue, line), created, id)
    if is_keys_line then queues.open(queue, line) end
  end
  if deadline then call('ZADD', 'fq:deadlines', deadline, id) end
end

-- Takes a job out of its queue, and ends its lease if it is running.
function queues.remove(id)
  call('ZREM', queues.pending(queues.position_of(id)), id)
  for _, index in ipairs({'fq:delayed', 'fq:deadlines', 'fq:leases'}) do call('ZREM', index, id) end
  call('DEL', 'fq:pieces:' .. id)
end

return queues
