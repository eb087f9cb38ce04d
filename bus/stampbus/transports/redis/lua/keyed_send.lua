-- ARGV is a JSON list of {ordering key, delay in milliseconds, limit and concurrency key}, and then the payloads.
-- Returns the first id. Ids are times in microseconds, so that they do not repeat after `last_id` was deleted.
local id = math.max(now * 1000, tonumber(redis.call('GET', last_id) or 0))
local first_id, messages = string.format('%016d', id + 1), cjson.decode(ARGV[1])
redis.call('SET', last_id, string.format('%d', id + #messages))

local new_entries, new_payloads, seen_keys = {}, {}, {}
for index, message in ipairs(messages) do
  local ordering_key, delay, limit = message[1], message[2], message[3]
  local id_text = string.format('%016d', id + index)
  local entry = (ordering_key == '' and NO_ORDERING_KEY or ordering_key) .. id_text
  if delay > 0 or limit ~= '' then entry = entry .. string.format('%014d', delay > 0 and now + delay + 1 or 0) .. limit end
  new_entries[2 * index - 1], new_entries[2 * index] = '0', entry
  new_payloads[2 * index - 1], new_payloads[2 * index] = id_text, ARGV[index + 1]
end
call_with_all('HSET', payloads, new_payloads)
for index, message in ipairs(messages) do
  local ordering_key = message[1]
  if ordering_key == '' or not (seen_keys[ordering_key] or find_first(entries, ordering_key)) then
    start_when_due(new_entries[2 * index])
  end
  seen_keys[ordering_key] = true
end
call_with_all('ZADD', entries, new_entries)
admit_all()
return first_id
