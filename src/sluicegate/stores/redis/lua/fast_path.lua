-- The script is these files, joined: fast_path, request, log, windows, bucket, auto, quotas,
-- leases, ledger, records, run.
-- Times are whole microseconds. Lua's numbers are doubles, which are exact up to 2^53.
--
-- The fast path answers 1 or 0 to a cost of 1 under one limit, and writes what the rest of the
-- script would. At anything unusual it gives way to the rest, having written nothing.
-- It comes first, because merely defining the rest of the script takes as long as all its work.

local floor, max, min = math.floor, math.max, math.min
local SECOND, LONG_AGO, EXACT = 1e6, -2 ^ 53, 2 ^ 53
local PAGE, ENTRY, EXACT_STAMPS = 32, 16, 1024

local format, fake, now, age = struct.unpack('<BBdd', ARGV[2])
if fake == 0 then
  local time = redis.call('TIME')
  now = time[1] * SECOND + time[2]
end

local function keep_until(key, time)
  -- A fake clock may stand still while Redis's own runs on, so its keys get a day more.
  redis.call('PEXPIRE', key, floor(min(time - now, EXACT) / 1000) + 2 + fake * 864e5)
end

local function fast_path()
  local period, count, capacity, spread, kind, state_key = struct.unpack('<dddBss', ARGV[3])
  local found = redis.call('HMGET', KEYS[1], 'format', 'times', 'head', 'notes')
  local origin, horizon, bound
  if found[1] then
    if found[1] + 0 > format then return end
    if found[4] then origin, horizon, bound = cmsgpack.unpack(found[4]) end
    if found[3] then
      local paused, overall = cmsgpack.unpack(found[3])
      if paused > now or overall or struct.unpack('<d', found[2]) > now then return end
    end
  end
  if bound then return end

  local key, paused, stored_expiry = KEYS[2], LONG_AGO, nil
  local a, b, c, d = 0, 0, 0, 0
  found = redis.call('HMGET', key, 'format', 'times', 'head', 'heard', 'leases')
  if found[1] then
    if found[1] + 0 > format or found[4] or found[5] then return end
    local written, stored_key, unstated, another
    written, stored_expiry = struct.unpack('<dd', found[2])
    paused, stored_key, unstated, a, b, c, d, another = cmsgpack.unpack(found[3])
    if written > now or paused > now then return end
    if stored_key ~= state_key or unstated or another or type(d) == 'table' then return end
    if stored_expiry <= now then
      if kind == 'sliding' then return end -- it has pages to delete
      paused, stored_expiry, a, b, c, d = LONG_AGO, nil, 0, 0, 0, 0
    end
  end

  local expires, field, page
  if kind == 'sliding' then -- a: total, b: first index, c: index after the last, d: first stamp
    if a > 0 and d <= now - period then
      field = state_key .. '#' .. floor(b / PAGE)
      page = redis.call('HGET', key, field)
      repeat
        local from = b % PAGE * ENTRY + 1
        if from + ENTRY > #page then return end
        local _, cost, following = struct.unpack('<ddd', page, from)
        a, b, d = a - cost, b + 1, following
      until d > now - period
      if a >= count then return end
    end
    if a >= count then return 0 end
    local stamp, last, cost = now, LONG_AGO, 0
    if c - b >= EXACT_STAMPS then stamp = now + -now % max(1, floor(period / EXACT_STAMPS)) end
    if c == 0 then
      page, d = '', stamp
    else
      local last_field = state_key .. '#' .. floor((c - 1) / PAGE)
      if field ~= last_field then page = redis.call('HGET', key, last_field) end
      field, last, cost = last_field, struct.unpack('<dd', page, #page - ENTRY + 1)
    end
    if last > stamp then return end
    if last == stamp then
      page = page:sub(1, -ENTRY - 1) .. struct.pack('<dd', stamp, cost + 1)
    else
      if c % PAGE == 0 then field, page = state_key .. '#' .. c / PAGE, '' end
      page, c = page .. struct.pack('<dd', stamp, 1), c + 1
    end
    a, expires = a + 1, stamp + period
  elseif kind == 'fixed' then -- a: end of the window, b: used
    if not origin then return end
    expires = now - (now - origin) % period + period
    if stored_expiry and a ~= expires then return end
    if b >= count then return 0 end
    a, b = expires, b + 1
  else -- a bucket. a: last empty, b: since, c: spent, d: cleared
    if not stored_expiry then a, b = now, now end
    local poured = (c - d + 1) * period
    if c > EXACT / 2 or poured >= EXACT or b > now then return end
    if (c - d + 1 - capacity) * period > (now - b) * count then return 0 end
    c, expires = c + 1, b - floor(-poured / count)
  end
  if spread == 1 and expires > (horizon or LONG_AGO) then return end

  local times = struct.pack('<dd', now, expires)
  local head = cmsgpack.pack(paused, state_key, false, a, b, c, d)
  if field then
    redis.call('HSET', key, 'times', times, 'head', head, field, page)
  else
    redis.call('HSET', key, 'times', times, 'head', head)
  end
  if not found[1] then redis.call('HSET', key, 'format', format) end
  if expires ~= stored_expiry then keep_until(key, expires) end
  return 1
end

if ARGV[3] then
  local allowed = fast_path()
  if allowed then return allowed end
end
