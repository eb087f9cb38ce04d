-- Compare and set, on the only key that this script is given. An empty `ttl` sets no expiry.
local key, expected, new, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local time = redis.call('TIME')
local value = redis.call('GET', key) or ''
if value ~= expected then return {0, value, time[1], time[2]} end
if new ~= '' or value ~= '' then
  -- Deleting first lets a full Redis take the write, so that rate-limited workers can still drain it.
  redis.call('DEL', key)
  if new ~= '' then redis.call('SET', key, new, unpack(ttl == '' and {} or {'PX', ttl})) end
end
return {1, new, time[1], time[2]}
