-- Small facts that all roles must agree on.
--
--   fq:memo:NAME  string  a value that is kept for a while
--   fq:stores     set     the addresses at which a role has seen a store

function operations.remember(args)
  return call('SET', 'fq:memo:' .. args.name, args.value, 'NX', 'GET', 'EX', args.seconds) or args.value
end

function operations.recall(args) return call('GET', 'fq:memo:' .. args.name) end

function operations.forget(args) call('DEL', 'fq:memo:' .. args.name) end

function operations.note_store(args) call('SADD', 'fq:stores', args.url) end

function operations.is_new_store(args)
  for _, count in ipairs(call('HVALS', 'fq:unfinished')) do
    if tonumber(count) ~= 0 then return false end
  end
  return call('SISMEMBER', 'fq:stores', args.url) == 0
end
