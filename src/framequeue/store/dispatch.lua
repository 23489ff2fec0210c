-- The end of the script: runs the operation that the first argument names.

local reply = operations[ARGV[1]]()
if #ended > 0 then call('PUBLISH', 'fq:finished', table.concat(ended, ' ')) end
if has_news_for_senders then call('PUBLISH', 'fq:deliveries', 'due') end
return reply
