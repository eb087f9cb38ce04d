-- Leases expired entries, and then those with the lowest turn. Returns the entries, their payloads, and how many of
-- them are redelivered. Returns nil if there are none.
local limit, nonce, deadline = tonumber(ARGV[1]), ARGV[2], string.format('%d', now + ARGV[3])
if redis.call('EXISTS', entries) == 0 then return nil end
allow_writes()

local due_entries = redis.call('ZRANGEBYSCORE', due_times, '-inf', now, 'LIMIT', 0, BATCH_COUNT)
call_with_all('ZREM', due_times, due_entries)
for _, entry in ipairs(due_entries) do start(entry) end
admit_all()

-- In a lease and in a member of `turns`, the entry begins at the same index.
local members = redis.call('ZRANGEBYSCORE', leases, '-inf', now, 'LIMIT', 0, limit)
local expired_count = #members
for index, member in ipairs(limit > expired_count and redis.call('ZRANGE', turns, 0, limit - expired_count - 1) or {}) do
  members[expired_count + index] = member
end
if not members[1] then return nil end

local ids, new_leases, lease_list = {}, {}, {}
for index, member in ipairs(members) do ids[index] = sub(member, 41, 56) end
local found = read_payloads(ids)
for index = 1, #found do
  lease_list[index] = nonce .. sub(members[index], 17)
  new_leases[2 * index - 1], new_leases[2 * index] = deadline, lease_list[index]
end
expired_count = math.min(expired_count, #found)
if expired_count > 0 then redis.call('ZREM', leases, unpack(members, 1, expired_count)) end
if #found > expired_count then redis.call('ZREMRANGEBYRANK', turns, 0, #found - expired_count - 1) end
call_with_all('ZADD', leases, new_leases)
return {table.concat(lease_list, ' '), found, expired_count}
