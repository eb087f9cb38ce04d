-- One page of the entries after ARGV[1]. Returns {entry, payload, delay, whether it is leased} for each, and the last id.
local found_entries, ids, page = redis.call('ZRANGEBYLEX', entries, ARGV[1], '+', 'LIMIT', 0, BATCH_COUNT), {}, {}
for index, entry in ipairs(found_entries) do ids[index] = sub(entry, 25, 40) end
local expired_leases = find_expired_leases()

local function is_leased(entry, id)
  local ordering_key, concurrency_key = sub(entry, 1, 24), sub(entry, 60)
  return (ordering_key == NO_ORDERING_KEY or find_first(entries, ordering_key) == entry)
    and not expired_leases[entry]
    and not redis.call('ZSCORE', turns, id .. entry)
    and not redis.call('ZSCORE', throttled, concurrency_key .. id .. entry)
end

for index, payload in ipairs(read_payloads(ids)) do
  local entry = found_entries[index]
  local retry_at = redis.call('ZSCORE', due_times, entry)
  local delay = math.max(0, tonumber(retry_at or sub(entry, 41, 54) .. '.0') - now)
  page[index] = {entry, payload, delay, not retry_at and is_leased(entry, ids[index]) and 1 or 0}
end
return {page, redis.call('GET', last_id) or '0'}
