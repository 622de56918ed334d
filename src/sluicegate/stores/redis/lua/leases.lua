-- The limit "N at once", as in leases.py. A record's `leases` are {id, until, id, until, ...}.
-- `most` is the caller's limit for a key and for all keys, each false if it states none.

local function leases()
  local TURN = SECOND

  local function live(list, without)
    local kept = {}
    for i = 1, list and #list or 0, 2 do
      if list[i + 1] > now and list[i] ~= without then
        kept[#kept + 1], kept[#kept + 2] = list[i], list[i + 1]
      end
    end
    return kept
  end

  local function ahead(list, id)
    for i = 1, #list, 2 do
      if list[i] == id then return (i - 1) / 2 end
    end
    return #list / 2
  end

  local function set(list, id, lapses)
    local i = 2 * ahead(list, id) + 1
    list[i], list[i + 1] = id, lapses
  end

  local function keep_turn(list, id)
    if (list[2 * ahead(list, id) + 2] or now) <= now + TURN / 2 then set(list, id, now + TURN) end
  end

  local function take(own, all, most, lease, room)
    local of_key, of_all = live(most[1] and own.leases), live(most[2] and all.leases)
    local id, length, queues = unpack(lease or {})
    local in_key, in_all = ahead(of_key, id), ahead(of_all, id)
    if not id then return false, in_key, in_all end
    local key_is_full, all_are_full = most[1] and in_key >= most[1], most[2] and in_all >= most[2]
    room = room and not (key_is_full or all_are_full)
    if room then
      set(of_key, id, now + length)
      set(of_all, id, now + length)
    elseif queues and (key_is_full or all_are_full) then
      keep_turn(of_key, id)
      if key_is_full then of_all = live(of_all, id) else keep_turn(of_all, id) end
    end
    if most[1] then own.leases = of_key end
    if most[2] then all.leases = of_all end
    return room, in_key, in_all
  end

  local function renew(record, id, length)
    local list = record.leases or {}
    if ahead(list, id) == #list / 2 then
      table.insert(list, 1, id)
      table.insert(list, 2, now)
    end
    set(list, id, now + length)
    record.leases = live(list)
    return #record.leases / 2
  end

  return take, renew
end

