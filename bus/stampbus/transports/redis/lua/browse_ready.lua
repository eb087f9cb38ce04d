-- One page of the entries that no worker holds, after one id and up to another, which is the newest unless given.
-- Returns their ids, their contents, where to go on from (empty at the end), that last id, and the time.
local after, last = ARGV[3], ARGV[4]

if last == '' then
  local newest = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  last = newest and newest[1] or '0-1'
end

local last_read = get_group_position()

local function is_unread(id)
  local time, number = string.match(id, '(%d+)-(%d+)')
  local read_time, read_number = string.match(last_read or '0-0', '(%d+)-(%d+)')
  if time == read_time then return tonumber(number) > tonumber(read_number) end
  return tonumber(time) > tonumber(read_time)
end

local function is_ready(id)
  if is_unread(id) then return true end
  local lease = get_lease(id)
  return lease and lease[3] >= get_lease_ms(lease[2])
end

-- Entries that are skipped shorten the page, so that a script never runs for long.
local limit = BATCH_COUNT
while after ~= '' and has_capacity(limit) do
  local entries = redis.call('XRANGE', stream, '(' .. after, last, 'COUNT', get_read_count(limit))
  if not entries[1] then after = '' end
  for _, entry in ipairs(entries) do
    if not has_capacity(limit) then break end
    if is_ready(entry[1]) then add_entry(entry) else limit = limit - 1 end
    after = entry[1]
  end
end
return {ids, contents, after, last, string.format('%.3f', get_time_ms())}
