-- What every script starts with.
local stream, delayed, group = KEYS[1], KEYS[2], ARGV[1]

-- Milliseconds by the server's clock, which is the only one that all clients share.
local function get_time_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + time[2] / 1000
end

local function is_error(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

-- A full Redis refuses a script only if its first write needs memory. This write needs none, and changes nothing.
local function allow_writes_when_full()
  redis.call('XACK', stream, group, '0-0')
end

local function create_group()
  if redis.call('EXISTS', stream) == 1 and #redis.call('XINFO', 'GROUPS', stream) > 0 then
    error(redis.error_reply('NOSETUP the stream has another consumer group, which would miss every message that ' ..
      'is handled here. Set `group` to its name, or choose another `queue_name`'))
  end
  allow_writes_when_full()
  redis.call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
end

local function group_exists()
  local reply = redis.pcall('XPENDING', stream, group, '0-1', '0-1', 1)
  if is_error(reply) and not string.find(reply.err, 'NOGROUP', 1, true) then error(reply) end
  return not is_error(reply)
end
