-- A sliding log: entries of (stamp, cost), oldest first, kept in pages that are read on demand.
-- Its state is {total, index of the first entry, index after the last, first stamp}.
-- That stamp saves reading the first page, and is out of date once the log is marked `moved`.

local function page_field(state_key, number)
  return state_key .. '#' .. number
end

local function page(log, number)
  local text = log.edited[number] or log.read[number]
  if not text then
    text = redis.call('HGET', log.key, page_field(log.state_key, number))
    log.read[number] = text
  end
  return text
end

local function entry(log, index)
  return struct.unpack('<dd', page(log, floor(index / PAGE)), index % PAGE * ENTRY + 1)
end

local function page_range(log)
  return floor(log[2] / PAGE), floor((log[3] - 1) / PAGE)
end

-- The pages from the one that holds `index` to the last, and how many bytes come before it there.
local function tail(log, index)
  local first, last, parts = floor(index / PAGE), floor((log[3] - 1) / PAGE), {}
  if first == last then return page(log, last), index % PAGE * ENTRY end
  for number = first, last do parts[#parts + 1] = page(log, number) end
  return table.concat(parts), index % PAGE * ENTRY
end

local function set_range(log, first, after)
  if first == after then first, after = 0, 0 end
  log[2], log[3], log.moved = first, after, log.moved or first ~= log[2] or after == 0
end

-- Replaces `count` entries from `index` on with the packed entries in `new`.
local function splice(log, index, count, new)
  log.moved = log.moved or index <= log[2]
  local text, before = tail(log, index)
  text = text:sub(1, before) .. new .. text:sub(before + count * ENTRY + 1)
  local number = floor(index / PAGE)
  for from = 1, #text, PAGE * ENTRY do
    log.edited[number] = text:sub(from, from + PAGE * ENTRY - 1)
    number = number + 1
  end
  set_range(log, log[2], log[3] - count + #new / ENTRY)
end

-- The index of the first entry later than `stamp`, and the cost at exactly `stamp`, if any.
local function find(log, stamp)
  local low, high, found = log[2], log[3], nil
  local probe = high - 1 -- nearly always the answer
  while low < high do
    local at, cost = entry(log, probe)
    if at == stamp then found = cost end
    if at > stamp then high = probe else low = probe + 1 end
    probe = floor((low + high) / 2)
  end
  return low, found
end

local function add(log, stamp, cost)
  local index, there = find(log, stamp)
  local merged = there and 1 or 0
  splice(log, index - merged, merged, struct.pack('<dd', stamp, cost + (there or 0)))
  log[1] = log[1] + cost
end

local function remove(log, stamp, amount)
  local index, there = find(log, stamp)
  if not there then return 0 end
  amount = min(amount, there)
  splice(log, index - 1, 1, amount < there and struct.pack('<dd', stamp, there - amount) or '')
  log[1] = log[1] - amount
  return amount
end

local function copy_entries(from, to)
  local text, before = tail(from, from[2])
  splice(to, 0, 0, text:sub(before + 1))
  to[1] = from[1]
end

-- Orders logs as Python orders their lists.
local function outweighs(log, other)
  if log[1] ~= other[1] then return log[1] > other[1] end
  for offset = 0, log[3] - log[2] - 1 do
    local stamp, cost = entry(log, log[2] + offset)
    local other_stamp, other_cost = entry(other, other[2] + offset)
    if stamp ~= other_stamp then return stamp > other_stamp end
    if cost ~= other_cost then return cost > other_cost end
  end
  return false
end
