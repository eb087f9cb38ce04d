-- Applies an action to the leases in a JSON list. For `requeue`, a delay and a payload follow for each.
-- For `renew`, the lease's duration follows. Returns a character for each lease: 1 if it was held.
local action, listed_leases = ARGV[1], cjson.decode(ARGV[2])
local may_be_blocked = action ~= 'renew' and action ~= 'release'
allow_writes()

local held_leases, held_entries, flags = {}, {}, {}
for index, deadline in ipairs(redis.call('ZMSCORE', leases, unpack(listed_leases))) do
  local lease = listed_leases[index]
  local is_held = deadline or (may_be_blocked and redis.call('ZREM', blocked, lease) == 1)
  flags[index] = is_held and '1' or '0'
  if is_held then
    local entry = sub(lease, 17)
    held_leases[#held_leases + 1], held_entries[#held_entries + 1] = lease, entry
    if action == 'renew' then
      redis.call('ZADD', leases, now + ARGV[3], lease)
    elseif action == 'release' then
      redis.call('ZADD', turns, get_current_turn(), sub(entry, 25, 40) .. entry)
    elseif action == 'block' then
      stop(entry)
      redis.call('ZADD', blocked, now, lease)
    elseif action == 'requeue' then
      local delay = tonumber(ARGV[2 * index + 1])
      stop(entry)
      redis.call('HSET', payloads, sub(entry, 25, 40), ARGV[2 * index + 2])
      start_at(entry, delay > 0 and now + delay + 1 or 0)
    end
  end
end
if action ~= 'renew' then call_with_all('ZREM', leases, held_leases) end
if action == 'settle' then delete(held_entries, held_entries) end
admit_all()
return table.concat(flags)
