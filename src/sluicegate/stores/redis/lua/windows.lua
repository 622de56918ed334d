-- The rules of windows/, which explains them. A state's numbers count from 1 here.
-- A `hold` is the call's margin, or false for a call that is not wrapped.
-- Redis runs a whole script on each call, so a window's functions are made only if it is used.

local makers = {}

-- For a limit that the caller does not state.
local function margin_of(rule)
  local longest = rule.window.longest_margin
  return margin or min(floor(rule.period / 4), SECOND, longest and longest(rule) or SECOND)
end

function makers.sliding()
  local window = {}

  local function rounded(rule, log, stamp)
    if log[3] - log[2] < EXACT_STAMPS then return stamp end
    return stamp + -stamp % max(1, floor(rule.period / EXACT_STAMPS))
  end

  function window.blank() return { 0, 0, 0, 0, edited = {}, read = {} } end

  function window.roll(rule, log)
    local index, gone = log[2], now - rule.period
    if not log.moved and log[4] > gone then return end
    while index < log[3] do
      local stamp, cost = entry(log, index)
      if stamp > gone then break end
      log[1], index = log[1] - cost, index + 1
    end
    set_range(log, index, log[3])
  end

  function window.used(_, log) return log[1] end

  function window.delay(rule, log, cost)
    local excess, index = log[1] + cost - rule.count, log[2]
    while excess > 0 do
      local stamp, freed = entry(log, index)
      excess, index = excess - freed, index + 1
      if excess <= 0 then return stamp + rule.period - now end
    end
    return 0
  end

  function window.earliest(rule, _, _, delay) return min(delay, rule.period) end

  local function enter(rule, log, at, cost)
    at = rounded(rule, log, at)
    add(log, at, cost)
    return at
  end

  function window.spend(rule, log, cost, hold) return enter(rule, log, now + (hold or 0), cost) end

  function window.refund(_, log, amount, mark) remove(log, mark, amount) end

  function window.finish(rule, log, at, cost, mark)
    if rounded(rule, log, at) >= mark then return mark end
    local moved = remove(log, mark, cost)
    return moved > 0 and enter(rule, log, at, moved) or mark
  end

  function window.in_flight(log, after)
    local cost = 0
    for index = find(log, after), log[3] - 1 do cost = cost + select(2, entry(log, index)) end
    return cost
  end

  function window.rewind(rule, log)
    local latest = now + margin_of(rule)
    local first, late = find(log, latest), window.in_flight(log, latest)
    if late > 0 then
      splice(log, first, log[3] - first, '')
      log[1] = log[1] - late
      window.spend(rule, log, late, margin_of(rule))
    end
  end

  function window.expires(rule, log)
    return log[1] > 0 and entry(log, log[3] - 1) + rule.period or LONG_AGO
  end

  return window
end

-- State: {end of the current window, used in it}.
local function counter(roll)
  local window = { roll = roll }

  function window.blank() return { LONG_AGO, 0, 0, 0 } end

  function window.used(_, state) return state[2] end

  function window.delay(rule, state, cost)
    return state[2] + cost <= rule.count and 0 or state[1] - now
  end

  function window.spend(_, state, cost)
    state[2] = state[2] + cost
    return state[1]
  end

  function window.refund(_, state, amount, mark)
    if mark == state[1] then state[2] = max(0, state[2] - amount) end
  end

  function window.expires(_, state) return state[1] end

  return window
end

function makers.fixed()
  return counter(function(rule, state)
    local start = now - (now - origin()) % rule.period
    local stop = start + rule.period
    if state[1] <= start then state[2] = 0 end
    state[1] = min(max(state[1], stop), stop + rule.period)
  end)
end

makers['first-call'] = function()
  return counter(function(rule, state)
    local length, opened = rule.period + 1, min(origin(), now)
    if state[1] <= opened then state[2] = 0 end
    state[1] = min(max(state[1], opened + length), now + length)
    if state[1] <= now then state[1], state[2] = now + length, 0 end
  end)
end

-- State: {end, used, used in the next window too, end of the next window}.
function makers.calendar()
  -- Lua knows no time zones. The client sends a run of windows, each {start, end}.
  local function bounds(rule)
    local run = calendars[rule.state_key] or {}
    for i = 1, #run - 2 do
      if run[i][1] <= now and now < run[i][2] then
        return run[i][1], run[i][2], run[i + 1][2], run[i + 2][2]
      end
    end
    need('calendar', rule.state_key)
  end

  local window = counter(function(rule, state)
    local start, stop, second, third = bounds(rule)
    if state[1] <= start then state[2], state[3] = state[1] == start and state[3] or 0, 0 end
    if state[1] <= stop then state[1], state[4] = stop, second
    else state[1], state[4] = second, third end
  end)
  local delay = window.delay

  function window.delay(rule, state, cost)
    return state[3] + cost > rule.count and state[4] - now or delay(rule, state, cost)
  end

  function window.spend(_, state, cost, hold)
    state[2] = state[2] + cost
    if not hold or now + hold < state[1] then return state[1] end
    state[3] = state[3] + cost
    return state[1] + 1
  end

  function window.refund(rule, state, amount, mark)
    if mark == state[1] + 1 then state[3] = max(0, state[3] - amount) end
    if mark == state[1] or mark == state[1] + 1 or mark == bounds(rule) + 1 then
      state[2] = max(0, state[2] - amount)
    end
  end

  function window.expires(_, state) return state[3] > 0 and state[4] or state[1] end

  return window
end

local windows, rules = {}, {}

local function make_rule(state_key, kind, period, measure, count, capacity, its_margin)
  windows[kind] = windows[kind] or makers[kind]()
  rules[state_key] = {
    state_key = state_key, kind = kind, window = windows[kind],
    period = period, measure = measure, count = count, capacity = capacity, margin = its_margin,
  }
  return rules[state_key]
end

-- Any rule of a state_key will do to charge and to age its state.
local function rule_of(state_key)
  if rules[state_key] then return rules[state_key] end
  local kind, period, measure, option = state_key:match('^(.-):(.-):(.-):(.*)$')
  return make_rule(state_key, kind, tonumber(period), measure, tonumber(option))
end
