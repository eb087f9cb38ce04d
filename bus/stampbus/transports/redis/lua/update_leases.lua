-- Renews or releases the leases that end ARGV, as pairs of id and delivery count.
-- XCLAIM would take an entry from anybody, so each lease is first checked to be the one that was given out.
local consumer, action = ARGV[3], ARGV[4]

if not group_exists() then return end
for i = 5, #ARGV, 2 do
  local id = ARGV[i]
  local lease = get_lease(id)
  if lease and lease[2] == consumer and lease[4] == tonumber(ARGV[i + 1]) then
    if action == 'release' then release(id) else redis.call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID') end
  end
end
