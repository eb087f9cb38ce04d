-- A member is a field of its group's hash, named by its index, with the content "status:value".
-- ARGV: the transition, then an index and a value for each member.
local key, expected, status = KEYS[1], ARGV[1], ARGV[2]
if redis.call('EXISTS', key) == 1 then
  redis.call('HDEL', key, '') -- Lets a full Redis take the writes.
  local counts = {}
  for index = 3, #ARGV, 2 do
    local previous = string.match(redis.call('HGET', key, ARGV[index]) or 'unknown', '^%a+')
    if string.find(expected, previous, 1, true) then
      redis.call('HSET', key, ARGV[index], status .. ':' .. ARGV[index + 1])
      counts[previous] = (counts[previous] or 0) - 1
      counts[status] = (counts[status] or 0) + 1
    end
  end
  for _, outcome in ipairs({'succeeded', 'failed', 'cancelled'}) do
    if counts[outcome] then redis.call('HINCRBY', key, outcome, counts[outcome]) end
  end
end
return read_records()
