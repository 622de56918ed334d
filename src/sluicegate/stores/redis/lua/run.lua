-- KEYS[1] is the shared record. An op is {name, index of its key, ...}.

local function stated(list)
  for i = 1, #list do
    list[i] = make_rule(unpack(list[i]))
    list[list[i].state_key] = list[i]
  end
  return list
end

local function carry_out(op, own)
  local name, all = op[1], shared
  if name == 'ask' and op[5] == 'look' then own, all = copy_of(own), copy_of(all) end
  if name == 'lease' then
    local most, _, renew = all_terms[op[3]].most, leases()
    local in_key = most[1] and renew(own, op[4], op[5]) or 0
    return string.format('[%d,%d]', in_key, most[2] and renew(all, op[4], op[5]) or 0)
  end
  if name ~= 'amend' then catch_up(own) end
  if name == 'ask' or name == 'amend' or name == 'report' then
    local terms = all_terms[op[3]]
    margin = terms.margin
    if name == 'ask' then return ask(own, all, terms, op[4], op[5], op[6], op[7]) end
    if name == 'report' then return report(own, terms, op[4]) end
    return amend(own, unpack(op, 4))
  elseif name == 'pause' then
    pause(own, op[3])
  elseif name == 'resume' then
    own.paused, own.heard = LONG_AGO, nil
    if own == shared then
      own.resumed, own.touched, own.restarted = max(own.resumed or now, now) + 1, true, true
    end
  elseif name == 'restart' then
    shared.restarted = shared.restarted or now ~= (shared.origin or now - age)
    shared.origin, shared.touched = now, true
  elseif name == 'origin' then
    return digits(origin())
  elseif name == 'bind' then
    shared.bound, shared.touched = max(shared.bound or op[3], op[3]), true
    return digits(shared.horizon or LONG_AGO)
  end
  return '0'
end

local records, answers = {}, {}

local function decide()
  for i, terms in ipairs(all_terms) do
    local own, overall = stated(terms[2]), stated(terms[3])
    all_terms[i] = { margin = terms[1], own = own, overall = overall, most = terms[4] }
  end
  margin = all_terms[1] and all_terms[1].margin
  shared = load(KEYS[1], true)
  if placement.spread and shared.bound then need('home') end
  if placement.bound and not shared.bound then need('bind') end
  records[1] = shared
  for i = 2, #KEYS do
    records[i] = load(KEYS[i], false)
    if placement.bound and now < shared.bound and not (records[i].exists or placement.moved) then
      need('move')
    end
  end
  for i, op in ipairs(ops) do
    answers[i] = carry_out(op, records[op[2]])
  end
end

local decided, stopped = pcall(decide)
if not decided then
  if type(stopped) == 'table' and stopped.need then return stopped.need end
  error(stopped, 0)
end
for i = 2, #records do save_own(records[i]) end
save_shared()
return '[' .. digits(now) .. ',' .. table.concat(answers, ',') .. ']'
