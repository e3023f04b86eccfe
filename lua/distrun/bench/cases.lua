-- From a benchmark's options to its cases. Sizes and bandwidths are defined as in nccl-tests.
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local size = require "distrun.util.size"
local validate = require "distrun.util.validate"

local cases = {}

---@class distrun.BenchOptions
---@field ops? string|string[]
---@field sizes? distrun.Size|distrun.Size[]
---@field dtype? string|string[]
---@field op? string|string[] of the reductions
---@field root? integer
---@field in_place? boolean
---@field rewrite? boolean the input is written again before each call
---@field group? distrun.Group
---@field warmup? integer
---@field iters? integer
---@field duration? distrun.Duration of each case, without `iters`
---@field on_start? fun(case: distrun.BenchCase)
---@field on_row? fun(row: distrun.BenchRow)

---@class distrun.BenchCase
---@field op string
---@field bytes integer the larger of a rank's input and output
---@field count integer elements; one rank's part, where there are parts
---@field dtype string
---@field redop string "none" unless it reduces
---@field root integer -1 unless it has one
---@field in_place boolean
---@field rewrite boolean

---@class distrun.OpTraits
---@field reduces? boolean
---@field rooted? boolean
---@field parts? "input"|"output"|"both" which of them have a part for each rank
---@field overlaps? boolean it has an in-place form beside the other

cases.OPTIONS = {
  "ops",
  "sizes",
  "dtype",
  "op",
  "root",
  "in_place",
  "rewrite",
  "group",
  "warmup",
  "iters",
  "duration",
  "on_start",
  "on_row",
}
cases.NAMES = {
  "all_reduce",
  "reduce",
  "broadcast",
  "all_gather",
  "gather",
  "scatter",
  "reduce_scatter",
  "all_to_all",
  "sendrecv",
  "send",
  "barrier",
}

---@type table<string, distrun.OpTraits>
cases.TRAITS = {
  all_reduce = { reduces = true, overlaps = true },
  reduce = { reduces = true, rooted = true, overlaps = true },
  broadcast = { rooted = true },
  all_gather = { parts = "output", overlaps = true },
  gather = { parts = "output", rooted = true, overlaps = true },
  scatter = { parts = "input", rooted = true, overlaps = true },
  reduce_scatter = { parts = "input", reduces = true, overlaps = true },
  all_to_all = { parts = "both" },
  sendrecv = {},
  send = {},
  barrier = {},
}

local ALIASES = {
  allreduce = "all_reduce",
  allgather = "all_gather",
  reducescatter = "reduce_scatter",
  alltoall = "all_to_all",
  recv = "send",
}
local REDUCTIONS = { "sum", "prod", "min", "max", "avg" }
local SWEEP_LIMIT, PART_ALIGNMENT = 10000, 16

---@param op string
---@param ranks integer
---@return number busbw over algbw
function cases.bus_factor(op, ranks)
  local share = (ranks - 1) / ranks
  return op == "all_reduce" and 2 * share or cases.TRAITS[op].parts and share or 1
end

---@param least any
---@param most any
---@param factor any
---@param step? integer bytes to add, in place of the factor
---@return integer[]? sizes
---@return string? refusal
function cases.sweep(least, most, factor, step)
  local first, expected = size.parse(least)
  local last = size.parse(most)
  if not first or not last then
    return nil,
      ("a size must be %s, not %s"):format(
        expected or select(2, size.parse(most)),
        validate.describe(first and most or least)
      )
  elseif first < 1 or first > last then
    return nil,
      ("the sizes must rise from 1 B or more, but go from %s to %s"):format(
        size.format(first),
        size.format(last)
      )
  elseif not step and not (type(factor) == "number" and factor > 1) then
    return nil, "the factor must be a number above 1, not " .. validate.describe(factor)
  end
  local sizes, bytes = {}, first
  while bytes <= last do
    if #sizes == SWEEP_LIMIT then
      return nil, ("that is more than the limit of %d sizes"):format(SWEEP_LIMIT)
    end
    sizes[#sizes + 1] = bytes
    bytes = step and bytes + step or math.max(math.floor(bytes * factor), bytes + 1)
  end
  return sizes
end

---@param what string
---@param value any one name or a list, in which "all" stands for all
---@param known string[]
---@param resolve? fun(name: string): string?
---@return string[]? names
---@return string? refusal
local function read_names(what, value, known, resolve)
  local names = {}
  for _, given in ipairs(type(value) == "table" and value or { value }) do
    local name = resolve and type(given) == "string" and resolve(given) or given
    if name ~= "all" and not lists.index_of(known, name) then
      return nil, validate.unknown(what, name, known)
    end
    for _, each in ipairs(name == "all" and known or { name }) do
      names[#names + 1] = not lists.index_of(names, each) and each or nil
    end
  end
  return names[1] and names, not names[1] and ("no %s was given"):format(what) or nil
end

---@param value any
---@return integer[]? sizes
---@return string? refusal
local function read_sizes(value)
  local sizes = {}
  for i, given in ipairs(type(value) == "table" and value or { value }) do
    local bytes, expected = size.parse(given)
    if not bytes then
      return nil, ("a size must be %s, not %s"):format(expected, validate.describe(given))
    end
    sizes[i] = bytes
  end
  return sizes[1] and sizes, not sizes[1] and "no size was given" or nil
end

---A size too small for an aligned part, or for any, gets the least that there can be.
---@param op string
---@param bytes integer
---@param element_bytes integer
---@param ranks integer
---@return integer count
---@return integer bytes
local function fit(op, bytes, element_bytes, ranks)
  if op == "barrier" then
    return 0, 0
  end
  local parts = cases.TRAITS[op].parts and ranks or 1
  local count = math.max(math.floor(bytes / element_bytes / parts), 1)
  local unit = cases.TRAITS[op].parts and PART_ALIGNMENT / element_bytes or 1
  count = count >= unit and count - count % unit or count
  return count, count * parts * element_bytes
end

---What makes two rows comparable.
---@param case distrun.BenchCase
---@return string
function cases.name(case)
  local words = { case.op }
  if case.op ~= "barrier" then
    words[2] = ("%s %s"):format(
      case.bytes % 1024 == 0 and size.format(case.bytes) or case.bytes .. " B",
      case.dtype
    )
  end
  words[#words + 1] = case.redop ~= "none" and case.redop ~= "sum" and case.redop or nil
  words[#words + 1] = (case.root or 0) > 0 and "root " .. case.root or nil
  words[#words + 1] = case.in_place and "in place" or nil
  words[#words + 1] = case.rewrite and "rewritten" or nil
  return table.concat(words, " ")
end

---@param options distrun.BenchOptions
---@param ranks integer
---@return distrun.BenchCase[]? list
---@return string? refusal
function cases.list(options, ranks)
  local ops, no_ops = read_names(
    "collective",
    options.ops or "all_reduce",
    cases.NAMES,
    function(name)
      return ALIASES[name]
    end
  )
  local dtypes, no_dtypes =
    read_names("dtype", options.dtype or "f32", native.dtypes, native.describe_dtype)
  local redops, no_redops = read_names("op", options.op or "sum", REDUCTIONS)
  local sizes, no_sizes = read_sizes(options.sizes or cases.sweep(8, "64M", 2))
  local root = validate.to_whole(options.root or 0, 0, ranks - 1)
  if not (ops and dtypes and redops and sizes and root) then
    return nil,
      no_ops or no_dtypes or no_redops or no_sizes or ("root must be a rank from 0 to %d"):format(
        ranks - 1
      )
  end
  local list, listed, impossible = {}, {}, nil
  local function add(op, dtype, redop)
    local _, element_bytes, is_real = native.describe_dtype(dtype)
    if redop == "avg" and not is_real or op == "send" and ranks < 2 then
      impossible = op == "send" and "send needs at least 2 ranks"
        or "avg is not defined for " .. dtype
      return
    end
    for _, wanted in ipairs(sizes) do
      local case =
        { op = op, dtype = dtype, redop = redop, root = cases.TRAITS[op].rooted and root or -1 }
      case.count, case.bytes = fit(op, wanted, element_bytes, ranks)
      case.in_place = options.in_place and cases.TRAITS[op].overlaps or false
      case.rewrite = options.rewrite and op ~= "barrier" or false
      local key = cases.name(case) .. case.bytes
      list[#list + 1], listed[key] = not listed[key] and case or nil, true
    end
  end
  for _, op in ipairs(ops) do
    for _, dtype in ipairs(dtypes) do
      for _, redop in ipairs(cases.TRAITS[op].reduces and redops or { "none" }) do
        add(op, dtype, redop)
      end
    end
  end
  return list[1] and list, not list[1] and impossible or nil
end

return cases
