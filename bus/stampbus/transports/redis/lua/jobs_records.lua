-- Returns the records of the hashes in KEYS as JSON. A missing field is false.
local function read_records()
  local records = {}
  for index, key in ipairs(KEYS) do
    records[index] = redis.call('HMGET', key, 'status', 'value', 'total', 'succeeded', 'failed', 'cancelled')
  end
  return cjson.encode(records)
end
