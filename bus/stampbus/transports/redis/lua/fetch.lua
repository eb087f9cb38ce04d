-- Leases released entries, then expired ones, then new ones. Returns their ids, their contents, a pair of
-- {delivery count, redelivered} for each that is not new, and the milliseconds until a delay ends, or -1.
-- Returns nil if the queue may not be created.
local consumer, limit, auto_setup = ARGV[3], tonumber(ARGV[4]), ARGV[5] == '1'
local sweep_cursor = tonumber(ARGV[6])

local MIN_PROMOTED_COUNT = 100
local MAX_SCANNED_LEASES = 5000
local claims = {}

local function promote_due()
  local time, moved = nil, 0
  for _ = 1, math.max(limit, MIN_PROMOTED_COUNT) do
    local first = redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')
    if not first[1] then return -1 end
    if not time then
      time = get_time_ms()
      allow_writes_when_full()
    end
    if tonumber(first[2]) > time then return math.ceil(math.min(first[2] - time, 2 ^ 31)) end
    redis.call('XADD', stream, '*', 'message', (decode_member(first[1])))
    redis.call('ZREMRANGEBYRANK', delayed, 0, 0)
    moved = moved + #first[1]
    if moved > BATCH_BYTES then break end
  end
  return 0
end

local function claim_expired(owner)
  if not has_capacity(limit) then return end
  for _, lease in ipairs(find_expired_leases(owner, limit - count)) do
    if not has_capacity(limit) then return end
    local entry = redis.call('XCLAIM', stream, group, consumer, 0, lease[1])[1]
    if entry then
      add_entry(entry)
      claims[count] = {lease[4] + 1, owner == RELEASED and 0 or 1}
    else
      redis.call('XACK', stream, group, lease[1]) -- somebody deleted the entry
    end
  end
end

-- Every lease of an idle consumer has expired. A live one seldom has any such, and looking takes a step for each
-- that it holds, so live consumers are searched in turn, from where the cursor points.
local function sweep()
  local consumers, scanned = read_xinfo('CONSUMERS', stream, group), 0
  for i = 1, #consumers do
    local owner = consumers[(sweep_cursor + i) % #consumers + 1]
    local is_idle = owner.idle >= get_lease_ms(owner.name)
    if owner.pending == 0 then
      -- Safe in a script alone: deleting a consumer drops its leases. A live one comes back with its next read.
      if is_idle and owner.name ~= consumer then redis.call('XGROUP', 'DELCONSUMER', stream, group, owner.name) end
    elseif is_idle then
      claim_expired(owner.name)
    elseif scanned < MAX_SCANNED_LEASES then
      scanned = scanned + owner.pending
      claim_expired(owner.name)
    end
  end
end

local function read_new()
  while has_capacity(limit) do
    local size = get_read_count(limit)
    local reply = redis.call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', size, 'STREAMS', stream, '>')
    if not reply then return end
    local entries = reply[1][2]
    for i = 1, #entries do
      if bytes <= BATCH_BYTES then add_entry(entries[i]) else release(entries[i][1]) end
    end
    if #entries < size then return end
  end
end

if not group_exists() then
  if not auto_setup then return nil end
  create_group()
end
local next_due = promote_due()
claim_expired(RELEASED)
if sweep_cursor then sweep() end
read_new()
return {table.concat(ids, ' '), contents, claims, next_due}
