-- A delayed message is a member of the sorted set, scored by when it is due. A token makes the member unique:
-- 16 digits for when it was sent, then 10 for its sequence number.

local function build_token(sent_at, sequence_number)
  return string.format('%016.0f%010d', sent_at * 1000, sequence_number)
end

local function encode_member(payload, token, for_php)
  if for_php and string.sub(payload, 1, 1) == '{' and string.sub(payload, -1) == '}' then
    return string.sub(payload, 1, -2) .. ',"uniqid":"' .. token .. '"}'
  end
  return '#' .. token .. payload
end

-- Returns the payload, and the token if there is one.
local function decode_member(member)
  if string.sub(member, 1, 1) == '#' then return string.sub(member, 28), string.sub(member, 2, 27) end
  local json = string.match(member, '^s:%d+:"(.*)";$') or member
  local ending, token = string.match(string.sub(json, -100), '(,"uniqid":"([^"]*)"})$')
  if not ending then return json end
  return string.sub(json, 1, -#ending - 1) .. '}', token
end

local function is_sent_after(token, time)
  return token and #token == 26 and (tonumber(string.sub(token, 1, 16)) or 0) / 1000 > time
end
