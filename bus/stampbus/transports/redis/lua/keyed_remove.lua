-- Deletes the entries in ARGV, unless they have been leased since they were browsed.
allow_writes()
local deleted_entries, first_entries, expired_leases = {}, {}, find_expired_leases()
for _, entry in ipairs(ARGV) do
  local member, ordering_key = sub(entry, 25, 40) .. entry, sub(entry, 1, 24)
  local was_started = redis.call('ZREM', turns, member) + redis.call('ZREM', due_times, entry)
    + redis.call('ZREM', throttled, sub(entry, 60) .. member)
    + (expired_leases[entry] and redis.call('ZREM', leases, expired_leases[entry]) or 0) > 0
  if was_started then first_entries[#first_entries + 1] = entry end
  if was_started or (ordering_key ~= NO_ORDERING_KEY and find_first(entries, ordering_key) ~= entry) then
    deleted_entries[#deleted_entries + 1] = entry
  end
end
delete(deleted_entries, first_entries)
admit_all()
