-- A batch of stream entries, bounded by count and by bytes.

-- Redis cannot tell an entry's size without reading it. Reading a few at a time bounds what a run of huge ones costs.
local MAX_READ_COUNT = 16

local ids, contents, count, bytes, largest = {}, {}, 0, 0, 0

local function has_capacity(limit)
  return count < limit and bytes <= BATCH_BYTES
end

local function get_read_count(limit)
  local fitting_count = count == 0 and 1 or math.ceil((BATCH_BYTES + 1 - bytes) / (largest + 1))
  return math.min(MAX_READ_COUNT, limit - count, fitting_count)
end

local function add_entry(entry)
  local fields = entry[2]
  local content, size = fields[2], #fields[2]
  if fields[3] or fields[1] ~= 'message' then content, size = fields, #table.concat(fields) end
  count, bytes = count + 1, bytes + size
  if size > largest then largest = size end
  ids[count], contents[count] = entry[1], content
end
