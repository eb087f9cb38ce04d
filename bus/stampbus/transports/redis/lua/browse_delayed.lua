-- One page of the delayed messages that were sent by a given time. The cursor is a score, and how many members
-- with that score to skip. Returns {payload, milliseconds until due, member, score} for each, then the next
-- cursor, whose score is empty at the end.
local started_at, score, skip_count = tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])

local time, page, bytes = get_time_ms(), {}, 0
local start = redis.call('ZCOUNT', delayed, '-inf', '(' .. score) + skip_count
for rank = start, start + BATCH_COUNT - 1 do
  local found = redis.call('ZRANGE', delayed, rank, rank, 'WITHSCORES')
  if not found[1] then return {page, '', 0} end
  score, skip_count = found[2], found[2] == score and skip_count + 1 or 1
  local payload, token = decode_member(found[1])
  if not is_sent_after(token, started_at) then
    page[#page + 1] = {payload, math.ceil(math.max(0, score - time)), found[1], score}
  end
  bytes = bytes + #payload
  if bytes > BATCH_BYTES then break end
end
return {page, score, skip_count}
