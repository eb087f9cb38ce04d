-- What the scripts of a keyed queue share. `transports/keyed/base.py` describes the states of a message.
-- An entry is the digest of the ordering key (24 characters) and an id (16). With a delay or a concurrency key, the due
-- time (14), the limit (5) and that key's digest follow. A lease is a nonce (16) and an entry.
local entries = KEYS[1]   -- Every entry, sorted as text, and so by ordering key and then by id.
local payloads = KEYS[2]  -- By id.
local due_times = KEYS[3] -- The entries that wait for a delay.
local throttled = KEYS[4] -- Concurrency key, id and entry, sorted as text.
local admitted = KEYS[5]  -- Concurrency key and id, sorted as text.
local turns = KEYS[6]     -- Id and entry of the admitted messages without a lease, by turn.
local leases = KEYS[7]    -- By deadline.
local blocked = KEYS[8]   -- Leases that do not expire.
local last_id = KEYS[9]

local NO_ORDERING_KEY = string.rep('-', 24)
local sub = string.sub
local now = math.floor(get_time_ms())

-- Lua passes at most 8,000 arguments to a function.
local function call_with_all(command, key, arguments)
  for start = 1, #arguments, 2 * BATCH_COUNT do
    redis.call(command, key, unpack(arguments, start, math.min(#arguments, start + 2 * BATCH_COUNT - 1)))
  end
end

-- A full Redis refuses a script only if its first write needs memory. This write needs none, and changes nothing.
local function allow_writes()
  redis.call('ZREM', leases, '')
end

local function get_current_turn()
  return tonumber(redis.call('ZRANGE', turns, 0, 0, 'WITHSCORES')[2] or 0)
end

local function find_first(sorted_set, prefix)
  return redis.call('ZRANGEBYLEX', sorted_set, '[' .. prefix, '(' .. prefix .. '~', 'LIMIT', '0', '1')[1]
end

-- Returns the expired leases by entry.
local function find_expired_leases()
  local found = {}
  for _, lease in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now)) do found[sub(lease, 17)] = lease end
  return found
end

-- `start`, `stop` and `delete` collect changes, and `admit_all` applies them.
local startable, changed_limits = {}, {}

-- Call for the first entry of an ordering key, once its delay has ended.
local function start(entry)
  if #entry > 59 then
    local concurrency_key = sub(entry, 60)
    redis.call('ZADD', throttled, '0', concurrency_key .. sub(entry, 25, 40) .. entry)
    changed_limits[concurrency_key] = true
  else
    startable[#startable + 1] = sub(entry, 25, 40) .. entry
  end
end

local function start_at(entry, due_at)
  if due_at > now then redis.call('ZADD', due_times, due_at, entry) else start(entry) end
end

local function start_when_due(entry)
  start_at(entry, #entry > 40 and tonumber(sub(entry, 41, 54)) or 0)
end

-- Call when an entry stops counting toward its concurrency limit.
local function stop(entry)
  if #entry > 59 then
    local concurrency_key = sub(entry, 60)
    redis.call('ZREM', admitted, concurrency_key .. sub(entry, 25, 40))
    changed_limits[concurrency_key] = true
  end
end

local function admit_all()
  if not startable[1] and not next(changed_limits) then return end
  local next_turn, arguments = get_current_turn() + 1, {}
  local score = string.format('%d', next_turn)
  for index, member in ipairs(startable) do
    arguments[2 * index - 1], arguments[2 * index] = score, member
  end
  for key in pairs(changed_limits) do
    local count, first = redis.call('ZLEXCOUNT', admitted, '[' .. key, '(' .. key .. '~'), find_first(throttled, key)
    while first and count < tonumber(sub(first, 95, 99)) do
      redis.call('ZREM', throttled, first)
      redis.call('ZADD', admitted, '0', sub(first, 1, 40))
      arguments[#arguments + 1] = next_turn + count
      arguments[#arguments + 1] = sub(first, 25)
      count, first = count + 1, find_first(throttled, key)
    end
  end
  call_with_all('ZADD', turns, arguments)
end

-- Deletes entries, and starts the successors of `first_entries`, which were the first of their ordering keys.
local function delete(deleted_entries, first_entries)
  local ids = {}
  for index, entry in ipairs(deleted_entries) do
    ids[index] = sub(entry, 25, 40)
    stop(entry)
  end
  call_with_all('ZREM', entries, deleted_entries)
  call_with_all('HDEL', payloads, ids)
  for _, entry in ipairs(first_entries) do
    local ordering_key = sub(entry, 1, 24)
    local successor = ordering_key ~= NO_ORDERING_KEY and find_first(entries, ordering_key)
    if successor then start_when_due(successor) end
  end
  if redis.call('EXISTS', entries) == 0 then redis.call('DEL', last_id) end
end

-- Returns the payloads of the first of `ids`, up to the one that takes their size past BATCH_BYTES.
local function read_payloads(ids)
  local found, byte_count = {}, 0
  for start = 1, #ids, 16 do
    for _, payload in ipairs(redis.call('HMGET', payloads, unpack(ids, start, math.min(#ids, start + 15)))) do
      found[#found + 1], byte_count = payload or '', byte_count + #(payload or '')
      if byte_count > BATCH_BYTES then return found end
    end
  end
  return found
end
