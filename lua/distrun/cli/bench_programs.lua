-- The other benchmarks whose command lines `distrun bench` takes. CMakeLists.txt makes a link for each.
local lazy = require "distrun.util.lazy"

local nccl_tests = lazy "distrun.cli.nccl_tests"
local osu = lazy "distrun.cli.osu"

local bench_programs = {}

local NCCL_TESTS = " all_gather all_reduce alltoall alltoallv broadcast gather hypercube reduce "
  .. "reduce_scatter scatter sendrecv "

---@class distrun.BenchProgram
---@field complete fun(line: distrun.CommandLine, name: string): string?
---@field parse fun(line: distrun.CommandLine, name: string): distrun.BenchRequest?, string?

---@param name? string
---@return distrun.BenchProgram?
function bench_programs.find(name)
  if name == "osu_latency" or name == "osu_bw" then
    return osu
  end
  local op = name and name:gsub("_mpi$", ""):match "^([%l_]+)_perf$"
  return op and NCCL_TESTS:find(" " .. op .. " ", 1, true) and nccl_tests or nil
end

return bench_programs
