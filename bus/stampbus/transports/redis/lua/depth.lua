-- Returns ready, in flight, delayed, and in milliseconds or -1: until a delay ends, and the age of the oldest ready.
-- The group's own `lag` is no use: it is missing or wrong once entries have been deleted.
local time = get_time_ms()
local ready, in_flight, oldest = 0, 0, nil

local function count_ready(number, since)
  ready, oldest = ready + number, math.min(oldest or since, since)
end

local function get_entry_time(id)
  return tonumber(string.match(id, '^%d+'))
end

local last_read, pending = get_group_position()
local unread = redis.call('XRANGE', stream, '(' .. (last_read or '0-0'), '+', 'COUNT', 1)[1]
if unread then count_ready(math.max(1, redis.call('XLEN', stream) - (pending or 0)), get_entry_time(unread[1])) end

for _, owner in ipairs(last_read and pending > 0 and read_xinfo('CONSUMERS', stream, group) or {}) do
  local lease = get_lease_ms(owner.name)
  local is_idle = owner.idle >= lease
  local expired = owner.pending > 0 and find_expired_leases(owner.name, is_idle and 1 or owner.pending) or {}
  local number = expired[1] and is_idle and owner.pending or #expired
  if number > 0 then count_ready(number, lease == 0 and get_entry_time(expired[1][1]) or time - expired[1][3] + lease) end
  in_flight = in_flight + owner.pending - number
end

local function get_due_time(rank)
  return tonumber(redis.call('ZRANGE', delayed, rank, rank, 'WITHSCORES')[2])
end

local due = redis.call('ZCOUNT', delayed, '-inf', time)
local waiting = redis.call('ZCARD', delayed) - due
if due > 0 then count_ready(due, get_due_time(0)) end
local next_due = waiting > 0 and math.ceil(get_due_time(due) - time) or -1
return {ready, in_flight, waiting, next_due, oldest and math.max(0, time - oldest) or -1}
