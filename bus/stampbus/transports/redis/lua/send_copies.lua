-- If the value of KEYS[1] starts with the revision ARGV[1], adds the payloads that end ARGV to their queues.
-- ARGV[2] lists {index of the stream in KEYS, delay} for each. A queue's sorted set follows its stream in KEYS.
if string.sub(redis.call('GET', KEYS[1]) or '', 1, math.max(1, #ARGV[1])) ~= ARGV[1] then return nil end

local sent_at = get_time_ms()

local function add_delayed(key, payload, delay)
  local delayed_count = redis.pcall('ZCARD', key)
  if is_error(delayed_count) then return delayed_count end
  local member = encode_member(payload, build_token(sent_at, delayed_count + 1), false)
  return redis.pcall('ZADD', key, string.format('%.0f', math.ceil(sent_at + delay * 1000)), member)
end

for index, copy in ipairs(cjson.decode(ARGV[2])) do
  local key_index, delay, payload = copy[1], copy[2], ARGV[index + 2]
  local reply = delay > 0 and add_delayed(KEYS[key_index + 1], payload, delay)
    or redis.pcall('XADD', KEYS[key_index], '*', 'message', payload)
  -- Redis does not roll a script back, so the client must know whether an earlier payload was added.
  if is_error(reply) then return index == 1 and reply or redis.error_reply('PARTIAL ' .. reply.err) end
end
return 'OK'
