-- Adds the payloads that end ARGV to the stream, or to the sorted set if their delay is positive. Returns their
-- entry ids, with an empty one for each delayed payload. Returns nil if the queue may not be created.
local auto_setup, for_php, delays = ARGV[2] == '1', ARGV[3] == '1', cjson.decode(ARGV[4])

if not auto_setup and redis.call('EXISTS', stream) == 0 then return nil end

local entry_ids, sent_at, delayed_count = {}, nil, nil

local function add_delayed(payload, delay, index)
  sent_at, delayed_count = sent_at or get_time_ms(), delayed_count or redis.pcall('ZCARD', delayed)
  if is_error(delayed_count) then return delayed_count end
  local member = encode_member(payload, build_token(sent_at, delayed_count + index), for_php)
  return redis.pcall('ZADD', delayed, string.format('%.0f', math.ceil(sent_at + delay * 1000)), member)
end

for index, delay in ipairs(delays) do
  local payload = ARGV[index + 4]
  local reply = delay > 0 and add_delayed(payload, delay, index) or redis.pcall('XADD', stream, '*', 'message', payload)
  -- Redis does not roll a script back, so the client must know whether an earlier payload was added.
  if is_error(reply) then return index == 1 and reply or redis.error_reply('PARTIAL ' .. reply.err) end
  entry_ids[index] = delay > 0 and '' or reply
end
return table.concat(entry_ids, ',')
