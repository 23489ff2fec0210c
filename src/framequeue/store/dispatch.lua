-- The end of the script: runs the operation that the first argument names.

local reply = operations[ARGV[1]]()
if #ended > 0 then call('PUBLISH', 'fq:finished', table.concat(ended, ' ')) end
for channel in pairs(news) do call('PUBLISH', channel, 'due') end
return reply
