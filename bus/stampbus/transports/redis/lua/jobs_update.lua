-- KEYS: the notification stream, then a hash for each job. ARGV: the transition, then a value for each job.
-- Returns a flag for each job that says whether the transition applied.
local expected, status, ttl, is_outcome = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
-- A full Redis refuses a script only if its first write needs memory. It must refuse only new jobs.
if expected ~= 'unknown' then redis.call('HDEL', KEYS[2], '') end
local flags = {}
for index = 2, #KEYS do
  local key = KEYS[index]
  if string.find(expected, redis.call('HGET', key, 'status') or 'unknown', 1, true) then
    redis.call('HSET', key, 'status', status, 'value', ARGV[index + 3])
    if ttl ~= '' then redis.call('PEXPIRE', key, ttl) end
    flags[index - 1] = '1'
  else
    flags[index - 1] = '0'
  end
end
if is_outcome then
  redis.call('XADD', KEYS[1], 'MAXLEN', 1, '*', 'status', status)
  redis.call('PEXPIRE', KEYS[1], 2000)
end
return table.concat(flags)
