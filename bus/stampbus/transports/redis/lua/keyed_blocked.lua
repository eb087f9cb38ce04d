-- Returns the blocked leases from rank ARGV[1] to rank ARGV[2], and the payloads of the first of them.
local found_leases, ids = redis.call('ZRANGE', blocked, ARGV[1], ARGV[2]), {}
for index, lease in ipairs(found_leases) do ids[index] = sub(lease, 41, 56) end
return {found_leases, read_payloads(ids)}
