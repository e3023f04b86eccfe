-- Lists the cases that a benchmark's options ask for. A case is one collective with one size, dtype and
-- reduction. Sizes and bandwidths are defined as in nccl-tests.
local lists = require "distrun.util.lists"
local native = require "distrun.native"
local size = require "distrun.util.size"
local validate = require "distrun.util.validate"

local cases = {}

---@class distrun.BenchOptions
---@field ops? string|string[] the collectives
---@field sizes? distrun.Size|distrun.Size[]
---@field dtype? string|string[]
---@field op? string|string[] the reductions, like "sum"
---@field root? integer
---@field in_place? boolean
---@field rewrite? boolean the input is written again before each call
---@field rotate? distrun.Size the calls move through buffers of this size
---@field split? "rail"|"node"|distrun.RankMask groups that all run at once
---@field cycles? integer how often the sweep runs; 0 is for ever
---@field average? "max"|"mean"|"min"|"first" of the ranks' times
---@field window? integer
---@field large? distrun.RunLength|{from: integer} how much to run from that many bytes on
---@field has_both_placements? boolean each size has a case out of place, and then one in place
---@field group? distrun.Group
---@field warmup? integer
---@field iters? integer
---@field duration? distrun.Duration how long to time each case, unless `iters` is given
---@field on_start? fun(case: distrun.BenchCase)
---@field on_row? fun(row: distrun.BenchRow)

---@class distrun.BenchCase
---@field op string the collective
---@field bytes integer the larger of a rank's input and output
---@field count integer the elements, or those of one rank's part if the collective has parts
---@field dtype string
---@field redop string the reduction, or "none"
---@field root integer -1 unless the collective has a root
---@field in_place boolean
---@field rewrite boolean
---@field rotate? integer
---@field split? string
---@field window? integer the messages of a stream that are in flight
---@field is_second_placement? boolean

---@class distrun.OpTraits
---@field reduces? boolean
---@field rooted? boolean
---@field parts? "input"|"output"|"both" which tensors consist of one part for each rank
---@field has_in_place? boolean the collective has both an in-place and an out-of-place form

---Ranks share a group if this operation on their numbers gives the same.
---@class distrun.RankMask
---@field operator "AND"|"OR"|"MOD"|"DIV"
---@field operand integer

cases.OPTIONS = {
  "ops",
  "sizes",
  "dtype",
  "op",
  "root",
  "in_place",
  "rewrite",
  "rotate",
  "split",
  "cycles",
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
-- "all" does not stand for these.
cases.FURTHER_NAMES = { "all_to_allv", "hypercube", "ping_pong", "stream" }

---@type table<string, distrun.OpTraits>
cases.TRAITS = {
  all_reduce = { reduces = true, has_in_place = true },
  reduce = { reduces = true, rooted = true, has_in_place = true },
  broadcast = { rooted = true },
  all_gather = { parts = "output", has_in_place = true },
  gather = { parts = "output", rooted = true, has_in_place = true },
  scatter = { parts = "input", rooted = true, has_in_place = true },
  reduce_scatter = { parts = "input", reduces = true, has_in_place = true },
  all_to_all = { parts = "both" },
  sendrecv = {},
  send = {},
  barrier = {},
  all_to_allv = { parts = "both" },
  hypercube = { parts = "output", has_in_place = true },
  ping_pong = {},
  stream = {},
}

local ALIASES = {
  allreduce = "all_reduce",
  allgather = "all_gather",
  reducescatter = "reduce_scatter",
  alltoall = "all_to_all",
  alltoallv = "all_to_allv",
  bcast = "broadcast",
  recv = "send",
}
-- What "all" stands for. The other dtypes are measured only by name.
local COMMON_DTYPES = { "f32", "f64", "f16", "bf16", "i8", "u8", "i32", "u32", "i64", "u64" }
local REDUCTIONS = { "sum", "prod", "min", "max", "avg" }
local MASK_OPERATORS = {
  AND = bit.band,
  OR = bit.bor,
  MOD = math.fmod,
  DIV = function(rank, divisor)
    return math.floor(rank / divisor)
  end,
}
local SWEEP_LIMIT = 10000
local PART_ALIGNMENT = 16 -- bytes

---The bytes over whose time a case's two bandwidths are reckoned.
---@param case distrun.BenchCase
---@param ranks integer
---@return number for_busbw
---@return number for_algbw
function cases.bus_bytes(case, ranks)
  local shared = case.bytes * (ranks - 1) / ranks
  if case.op == "all_reduce" then
    return 2 * shared, case.bytes
  elseif case.op == "hypercube" then
    return shared, shared
  end
  return cases.TRAITS[case.op].parts and shared or case.bytes, case.bytes
end

---Lists sizes from `least` up to `most`, each `factor` times the one before.
---@param least any
---@param most any
---@param factor any
---@param step? integer bytes to add, in place of the factor
---@return integer[]? sizes
---@return string? err
function cases.sweep(least, most, factor, step)
  local first, expected_first = size.parse(least)
  local last, expected_last = size.parse(most)
  if not first or not last then
    local shown = validate.describe(first and most or least)
    return nil, ("a size must be %s, not %s"):format(expected_first or expected_last, shown)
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
    if step then
      bytes = bytes + step
    else
      bytes = math.max(math.floor(bytes * factor), bytes + 1)
    end
  end
  return sizes
end

---Reads an option that takes one name or a list of names. "all" stands for every known name.
---@param what string
---@param value any
---@param known string[]
---@param resolve_alias? fun(name: string): string?
---@return string[]? names without repeats
---@return string? err
local function read_names(what, value, known, resolve_alias)
  if type(value) ~= "table" then
    value = { value }
  end
  local names = {}
  local function add(name)
    if not lists.index_of(names, name) then
      names[#names + 1] = name
    end
  end
  for _, name in ipairs(value) do
    if resolve_alias and type(name) == "string" then
      name = resolve_alias(name) or name
    end
    if name == "all" then
      for _, each in ipairs(known == native.dtypes and COMMON_DTYPES or known) do
        add(each)
      end
    elseif lists.index_of(known, name) or known == cases.NAMES and cases.TRAITS[name] then
      add(name)
    else
      return nil, validate.unknown(what, name, known)
    end
  end
  if #names == 0 then
    return nil, ("no %s was given"):format(what)
  end
  return names
end

---@param value any one size or a list of sizes
---@return integer[]? sizes
---@return string? err
local function read_sizes(value)
  if type(value) ~= "table" then
    value = { value }
  end
  local sizes = {}
  for i, given in ipairs(value) do
    local bytes, expected = size.parse(given)
    if not bytes then
      return nil, ("a size must be %s, not %s"):format(expected, validate.describe(given))
    end
    sizes[i] = bytes
  end
  if #sizes == 0 then
    return nil, "no size was given"
  end
  return sizes
end

---Rounds a size down to whole elements, and each rank's part down to a multiple of PART_ALIGNMENT.
---For example, an all_gather of 1024 bytes of f32 on 3 ranks gets parts of 84 elements, or 1008 bytes in
---all. A part that is smaller than the alignment is not aligned, and it has at least one element.
---@param op string
---@param bytes integer
---@param element_bytes integer
---@param ranks integer
---@return integer count
---@return integer bytes
local function round_size(op, bytes, element_bytes, ranks)
  if op == "barrier" then
    return 0, 0
  end
  local has_parts = cases.TRAITS[op].parts ~= nil
  local parts = has_parts and ranks or 1
  local count = math.max(math.floor(bytes / element_bytes / parts), 1)
  local alignment = PART_ALIGNMENT / element_bytes
  if has_parts and count >= alignment then
    count = count - count % alignment
  end
  return count, count * parts * element_bytes
end

---Names a case, like "reduce 1 KiB f32 max root 2". The name has all that must be equal for two rows
---to be comparable.
---@param case distrun.BenchCase
---@return string
function cases.name(case)
  local words = { case.op }
  if case.op ~= "barrier" then
    table.insert(words, case.bytes % 1024 == 0 and size.format(case.bytes) or case.bytes .. " B")
    table.insert(words, case.dtype)
  end
  if case.redop and case.redop ~= "none" and case.redop ~= "sum" then
    table.insert(words, case.redop)
  end
  if case.root and case.root > 0 then
    table.insert(words, "root " .. case.root)
  end
  if case.in_place then
    table.insert(words, "in place")
  elseif case.is_second_placement then
    table.insert(words, "again")
  end
  if case.rewrite then
    table.insert(words, "rewritten")
  end
  if case.rotate then
    table.insert(words, "rotated")
  end
  if case.split then
    table.insert(words, "split by " .. case.split)
  end
  return table.concat(words, " ")
end

---@param split string|distrun.RankMask
---@return string
local function name_split(split)
  return type(split) == "table" and split.operator .. " " .. split.operand or split --[[@as string]]
end

---Divides ranks into the groups of a split.
---@param split? string|distrun.RankMask
---@param nodes integer[] the node of each rank
---@return integer[]? colors each rank's group, from 0
---@return integer|string size_or_err the ranks of each group
function cases.split(split, nodes)
  if split and type(split) ~= "table" and split ~= "rail" and split ~= "node" then
    return nil, validate.unknown("split", split, { "rail", "node" })
  end
  local colors, seen_on_node, sizes = {}, {}, {}
  for i, node in ipairs(nodes) do
    seen_on_node[node] = (seen_on_node[node] or -1) + 1
    colors[i] = split == "rail" and seen_on_node[node] or split == "node" and node or 0
    if type(split) == "table" then
      colors[i] = MASK_OPERATORS[split.operator](i - 1, split.operand)
    end
    sizes[colors[i]] = (sizes[colors[i]] or 0) + 1
  end
  for _, count in next, sizes do
    if count ~= sizes[colors[1]] then
      return nil,
        ("the split by %s gives groups of different sizes"):format(name_split(assert(split)))
    end
  end
  return colors, sizes[colors[1]]
end

---The values that the cases combine.
---@class distrun.BenchChoices
---@field ops string[]
---@field dtypes string[]
---@field redops string[]
---@field sizes integer[]
---@field root integer
---@field rotate integer

---@param options distrun.BenchOptions
---@param ranks integer
---@return distrun.BenchChoices? choices
---@return string? err
local function read_choices(options, ranks)
  local ops, ops_err = read_names(
    "collective",
    options.ops or "all_reduce",
    cases.NAMES,
    function(name)
      return ALIASES[name]
    end
  )
  local dtypes, dtypes_err =
    read_names("dtype", options.dtype or "f32", native.dtypes, native.describe_dtype)
  local redops, redops_err = read_names("op", options.op or "sum", REDUCTIONS)
  local sizes, sizes_err = read_sizes(options.sizes or cases.sweep(8, "64M", 2))
  local root = validate.to_whole(options.root or 0, 0, ranks - 1)
  local rotate, expected = size.parse(options.rotate or 0)
  local err = ops_err
    or dtypes_err
    or redops_err
    or sizes_err
    or expected and "rotate must be " .. expected
  if err then
    return nil, err
  elseif not root then
    return nil, ("root must be a rank from 0 to %d"):format(ranks - 1)
  end
  return { ops = ops, dtypes = dtypes, redops = redops, sizes = sizes, root = root, rotate = rotate }
end

---Lists every combination of the options' values. Combinations that cannot run, such as the average of
---integers, are left out. That is an error if no case is left, or none of a collective that has to be named.
---@param options distrun.BenchOptions
---@param ranks integer
---@return distrun.BenchCase[]? list
---@return string? err
function cases.list(options, ranks)
  local choices, err = read_choices(options, ranks)
  if not choices then
    return nil, err
  end
  local list, is_listed = {}, {}
  local function add_sizes(op, dtype, redop)
    local traits = cases.TRAITS[op]
    local _, element_bytes, is_real = native.describe_dtype(dtype)
    if (op == "send" or op == "ping_pong" or op == "stream") and ranks < 2 then
      err = op .. " needs at least 2 ranks"
      return
    elseif op == "hypercube" and bit.band(ranks, ranks - 1) ~= 0 then
      err = ("hypercube needs a power of 2 of ranks, not %d"):format(ranks)
      return
    elseif redop == "avg" and not is_real then
      err = "avg is not defined for " .. dtype
      return
    end
    for _, wanted in ipairs(choices.sizes) do
      local count, bytes = round_size(op, wanted, element_bytes, ranks)
      for placement = 1, options.has_both_placements and 2 or 1 do
        local case = {
          op = op,
          bytes = bytes,
          count = count,
          dtype = dtype,
          redop = redop,
          root = traits.rooted and choices.root or -1,
          in_place = (options.in_place or placement == 2) and traits.has_in_place or false,
          rewrite = options.rewrite and op ~= "barrier" or false,
          rotate = choices.rotate > 0 and op ~= "barrier" and choices.rotate or nil,
          split = options.split and name_split(options.split),
          window = options.window,
          is_second_placement = placement == 2 or nil,
        }
        local key = cases.name(case) .. bytes
        -- Several sizes may round to the same one. The table of nccl-tests has a row for each even so.
        if not is_listed[key] or options.has_both_placements then
          is_listed[key] = true
          list[#list + 1] = case
        end
      end
    end
  end
  for _, op in ipairs(choices.ops) do
    local redops, before = cases.TRAITS[op].reduces and choices.redops or { "none" }, #list
    for _, dtype in ipairs(choices.dtypes) do
      for _, redop in ipairs(redops) do
        add_sizes(op, dtype, redop)
      end
    end
    if #list == before and lists.index_of(cases.FURTHER_NAMES, op) then
      return nil, err
    end
  end
  if #list == 0 then
    return nil, err
  end
  return list
end

return cases
