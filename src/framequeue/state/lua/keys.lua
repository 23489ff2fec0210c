-- The API keys. A revoked key stays, so that its name is not given away.
--
--   fq:keys  hash  by name, each key as JSON

operations.create_key = only_once(function(args)
  local is_free = args.replace or call('HEXISTS', 'fq:keys', args.name) == 0
  if is_free then call('HSET', 'fq:keys', args.name, args.key) end
  return {created = is_free}
end)

operations.revoke_key = only_once(function(args)
  local before = call('HGET', 'fq:keys', args.name)
  if not before then return {} end
  -- cjson would write an empty list back as an object.
  local key = string.gsub(before, '"revoked_at":null', '"revoked_at":"' .. args.at .. '"')
  call('HSET', 'fq:keys', args.name, key)
  return {key}
end)

function operations.get_key(args) return call('HGET', 'fq:keys', args.name) end

function operations.list_keys() return call('HVALS', 'fq:keys') end
