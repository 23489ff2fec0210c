-- How finished jobs, batches and uploads are deleted.
--
--   fq:uses:FILE  set  the jobs and batches that have named a file of the store, or 'gone'
--
-- A deleted job is hidden first. Its record goes after its files, so that a failure half way can be made up for.

local jobs, webhooks = import('jobs'), import('webhooks')

-- Returns the entry of the job's idempotency key, if that still stands for the job.
local function idempotency_entry(id)
  local name = job_fields(id, 'once')
  return name and string.sub(call('GET', 'fq:once:' .. name) or '', 1, #id) == id and 'fq:once:' .. name
end

local function awaits_delivery(id)
  local delivery = job_fields(id, 'delivery')
  return delivery and webhooks.is_pending(delivery)
end

local function drop_job(id)
  local key, bytes = job_fields(id, 'key', 'bytes')
  call('ZREM', 'fq:ended', id)
  call('ZREM', index_of(key or OPERATOR, 'jobs'), id)
  call('DECRBY', 'fq:ended:bytes', bytes or 0)
  call('DEL', job(id))
end

-- Returns the job's record if it can go now. One whose webhook is pending stays until that is sent.
local function hide(id)
  jobs.cancel(id)
  local key, delivery = job_fields(id, 'key', 'delivery')
  call('ZREM', index_of(key or OPERATOR, 'jobs'), id)
  call('HSET', job(id), 'deleted', 1)
  local entry = idempotency_entry(id)
  if entry then call('DEL', entry) end
  if awaits_delivery(id) then
    call('ZREM', 'fq:ended', id)
    return nil
  end
  call('ZADD', 'fq:ended', 0, id)
  if delivery then webhooks.drop(delivery) end
  return read_hash(job(id), id)
end

function operations.hide_job(args) return call('EXISTS', job(args.id)) == 1 and {hide(args.id)} end

function operations.drop_hidden_jobs(args)
  for _, id in ipairs(args.ids) do
    local deleted, key, stored = job_fields(id, 'deleted', 'key', 'stored')
    if deleted and stored then call('HINCRBY', 'fq:stored', key, -stored) end
    if deleted then drop_job(id) end
  end
end

-- Removes the batches and deliveries that ended more than `age` ago, and hides such jobs.
function operations.expire_records(args)
  local before, hidden = math.max(0, now - args.age), {}
  local function old(index) return call('ZRANGEBYSCORE', index, '-inf', before, 'LIMIT', 0, args.limit) end
  local job_ids, batch_ids, delivery_ids = old('fq:ended'), old('fq:batches:ended'), old('fq:deliveries:ended')
  for _, id in ipairs(job_ids) do
    local v, deleted = job_fields(id, 'v', 'deleted')
    if tonumber(v) > FORMAT or (awaits_delivery(id) and not deleted) then
      call('ZADD', 'fq:ended', now, id)
    else
      hidden[#hidden + 1] = hide(id)
    end
  end
  for _, id in ipairs(batch_ids) do
    call('ZREM', 'fq:batches:ended', id)
    call('ZREM', index_of(batch_fields(id, 'key') or OPERATOR, 'batches'), id)
    call('DEL', batch(id), batch(id) .. ':events')
  end
  for _, id in ipairs(delivery_ids) do webhooks.drop(id) end
  return {hidden = hidden, packs = old('fq:packs'), more = math.max(#job_ids, #batch_ids, #delivery_ids) == args.limit}
end

function operations.use_file(args)
  if call('SISMEMBER', 'fq:uses:' .. args.file, 'gone') == 1 then return false end
  call('SADD', 'fq:uses:' .. args.file, args.user)
  return true
end

function operations.file_users(args) return call('SMEMBERS', 'fq:uses:' .. args.file) end

function operations.mark_file_gone(args)
  local uses = 'fq:uses:' .. args.file
  if call('SISMEMBER', uses, 'gone') == 0 and call('SCARD', uses) ~= args.user_count then return false end
  call('DEL', uses)
  call('SADD', uses, 'gone')
  call('EXPIRE', uses, 600)
  return true
end

return {drop_job = drop_job, idempotency_entry = idempotency_entry}
