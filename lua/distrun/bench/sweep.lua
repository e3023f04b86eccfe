-- Runs the cases of a benchmark on the members of a group: in the groups of a split, for several cycles,
-- and again where a row is slower than its baseline.
local cases = require "distrun.bench.cases"
local collective = require "distrun.bench.collective"
local identity = require "distrun.process.identity"
local lists = require "distrun.util.lists"
local measure = require "distrun.bench.measure"
local native = require "distrun.native"
local validate = require "distrun.util.validate"

local sweep = {}

-- Noise only ever slows a row down, and it lasts a while. So a row that misses its limit is measured
-- again at the end, at most this often and with these seconds between the rounds, and keeps its best.
local REPEATS, PAUSE = 8, 0.2

---@class distrun.Sweep
---@field group distrun.Group
---@field own_group distrun.Group this rank's in the split
---@field options distrun.BenchOptions
---@field length distrun.RunLength
local Sweep = {}
Sweep.__index = Sweep

---All groups of a split begin together. Their times are averaged as those of ranks are.
---@param case distrun.BenchCase
---@return distrun.BenchRow
function Sweep:measure(case)
  local large, length = self.options.large, self.length
  if large and case.bytes >= large.from then
    length = { iters = large.iters, warmup = large.warmup, average = length.average }
  end
  if case.split then
    self.group:barrier()
  end
  local row, ranks = collective(case, self.own_group, length), self.own_group:size()
  if case.split then
    row.slowest_rank = lists.index_of(
      self.group:ranks(),
      self.own_group:ranks()[row.slowest_rank + 1]
    ) - 1
    local all = lists.filter(
      self.group:all_gather_object(self.own_group:rank() == 0 and row),
      function(each)
        return each
      end
    )
    local time, wrong = measure.average(lists.pluck(all, "time_us"), length.average), 0
    row = all[1]
    for _, each in ipairs(all) do
      row, wrong = each.time_us > row.time_us and each or row, wrong + each.wrong
    end
    row.time_us, row.wrong = time, wrong
  end
  local bus_bytes, bytes = cases.bus_bytes(case, ranks)
  local nanoseconds = math.max(row.time_us, 1e-6) * 1e3
  row.algbw, row.busbw = bytes / nanoseconds, bus_bytes / nanoseconds
  return row
end

---@param list distrun.BenchCase[]
---@param rows distrun.BenchRow[] which are replaced
---@param limits table<integer, number> the longest time of each row that passes
function Sweep:repeat_suspects(list, rows, limits)
  for round = 1, REPEATS do
    local suspects = lists.filter(lists.keys(limits), function(index)
      return rows[index].time_us > limits[index] and rows[index].wrong == 0
    end)
    if suspects[1] then
      native.sleep(PAUSE)
    end
    for _, index in ipairs(suspects) do
      local row = self:measure(list[index])
      if row.time_us < rows[index].time_us or row.wrong > 0 then
        rows[index] = row
      end
      rows[index].repeats = round
    end
  end
end

---The report of several cycles has each case's slowest, with the wrong elements of all.
---@param kept? distrun.BenchRow
---@param row distrun.BenchRow
---@return distrun.BenchRow
function sweep.keep_slowest(kept, row)
  if not kept then
    return row
  end
  local slowest = row.time_us > kept.time_us and row or kept
  slowest.wrong, slowest.cycles = kept.wrong + row.wrong, (kept.cycles or 1) + 1
  return slowest
end

---Every member of the group must call this function, and gets the same rows.
---@param call string for errors
---@param group distrun.Group
---@param options distrun.BenchOptions
---@param limits? table<integer, number> by the index of a case, from `Comparison:list_limits`
---@param on_cycle? fun(rows: distrun.BenchRow[])
---@return distrun.BenchRow[]
function sweep.run(call, group, options, limits, on_cycle)
  local length, size = measure.read_run_length(call, options), group:size()
  local self =
    setmetatable({ group = group, own_group = group, options = options, length = length }, Sweep)
  length.average = options.average
  if options.split then
    local colors, size_or_err =
      cases.split(options.split, group:all_gather_object(identity.node_rank))
    if not colors then
      validate.fail("%s: %s", call, size_or_err)
    end
    self.own_group, size = assert(group:split(assert(colors)[group:rank() + 1])), size_or_err --[[@as integer]]
  end
  local list, err = cases.list(options, size)
  if not list then
    validate.fail("%s: %s", call, err)
  end
  ---@cast list distrun.BenchCase[]
  local kept, cycles = {}, validate.whole(call, "cycles", options.cycles or 1, 0, 2 ^ 40)
  for _ = 1, cycles == 0 and math.huge or cycles do
    local rows = {}
    for i, case in ipairs(list) do
      if options.on_start then
        options.on_start(case)
      end
      rows[i] = self:measure(case)
      if options.on_row then
        options.on_row(rows[i])
      end
    end
    self:repeat_suspects(list, rows, limits or {})
    if on_cycle then
      on_cycle(rows)
    end
    for i, row in ipairs(rows) do
      kept[i] = sweep.keep_slowest(kept[i], row)
    end
  end
  if options.split then
    self.own_group:free()
  end
  return kept
end

return sweep
