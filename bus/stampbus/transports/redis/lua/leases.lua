-- A lease is an entry pending for a consumer. The consumer's name says how many milliseconds its leases last,
-- so workers with different settings agree. Released entries belong to a consumer whose leases last no time.
local RELEASED = 'stampbus:0:released'
local foreign_lease = tonumber(ARGV[2])

local function get_lease_ms(consumer)
  return tonumber(string.match(consumer, '^stampbus:(%d+):')) or foreign_lease
end

-- Each is {id, consumer, idle milliseconds, deliveries}.
local function find_expired_leases(consumer, max_count)
  return redis.call('XPENDING', stream, group, 'IDLE', get_lease_ms(consumer), '-', '+', max_count, consumer)
end

local function get_lease(id)
  return redis.call('XPENDING', stream, group, id, id, 1)[1]
end

local function release(id)
  -- Dated long ago, so that PHP's consumers claim it too.
  redis.call('XCLAIM', stream, group, RELEASED, 0, id, 'TIME', 1, 'JUSTID')
end

local function read_xinfo(...)
  local records = {}
  for i, fields in ipairs(redis.call('XINFO', ...)) do
    records[i] = {}
    for j = 1, #fields, 2 do records[i][fields[j]] = fields[j + 1] end
  end
  return records
end

-- The id of the last entry that the group has read, and how many it holds. Nothing if there is no group.
local function get_group_position()
  if not group_exists() then return end
  for _, found in ipairs(read_xinfo('GROUPS', stream)) do
    if found.name == group then return found['last-delivered-id'], found.pending end
  end
end
