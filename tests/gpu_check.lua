-- The checks that need a real GPU. It runs from the unpacked archive, as scripts/gpu-check does it:
--   bin/distrun share/distrun/tests/gpu_check.lua
-- It prints a row for each check, and then what the failed ones wrote.
local dist = require "distrun"
local uv = require "luv"

local SECONDS_IN_ALL = 450
local NO_GPU = 75
local OVERHEAD_LIMIT_US = 5
local TIMED_CALLS, TIMED_BYTES, TIMED_ROUNDS = 1000, 8, 3

local distrun = uv.exepath()
local top = distrun:match "^(.*)/bin/"
local conformance = top .. "/share/distrun/tests/conformance.lua"
local deadline = dist.now() + SECONDS_IN_ALL

local devices = dist.devices "cuda" -- a broken driver raises
if #devices == 0 then
  print("There is no GPU: " .. dist.backends().nccl.reason)
  os.exit(NO_GPU)
end
local nccl = dist.backends().nccl

local step_deadline

-- Gives a program's output, and raises unless it ends with `code`.
local function run(argv, env, code)
  local result = dist.run(argv, { timeout = math.max(step_deadline - dist.now(), 1), env = env })
  if result.code ~= (code or 0) then
    local ending = result.code == 124 and "out of time" or "status " .. result.code
    error(("%s\n%s%s"):format(ending, result.stdout, result.stderr), 0)
  end
  return result.stdout
end

local function job(ranks, ...)
  local sharing = ranks > #devices and "--share-devices" or "--bind=auto"
  return { distrun, "--backend=nccl", "--timeout=60", "--grace=5", sharing, "-n", ranks, ... }
end

local function conforms(ranks, env, ...)
  return assert(run(job(ranks, conformance, ...), env):match "%d+ calls")
end

local failures = {}

-- `body` gives what it saw, or nil and why it cannot run here.
local function check(name, seconds, body, ...)
  local started = dist.now()
  step_deadline = math.min(deadline, started + seconds)
  local ok, seen, why_not = pcall(body, ...)
  if not ok then
    failures[#failures + 1] = ("\n%s: %s"):format(name, seen)
  end
  local verdict = not ok and "FAILED" or seen and "ok" or "skipped"
  local detail = (seen or why_not):match "[^\n]*"
  print(("%-36s %-7s %4.0f s  %s"):format(name, verdict, dist.now() - started, detail))
  io.stdout:flush()
end

local function kernels_load()
  run(job(1, "-e", 'assert(require("distrun.native").load_kernels "cuda")'))
  return conforms(1, nil, "tensors")
end

local function sanitizer()
  for _, program in ipairs { "compute-sanitizer", "/usr/local/cuda/bin/compute-sanitizer" } do
    if dist.run({ program, "--version" }).code == 0 then
      -- It would count a query that answers "not ready" as an error.
      local options = { "--error-exitcode=9", "--report-api-errors=no" }
      local argv = { program, options[1], options[2], distrun, "--device=cuda", conformance }
      argv[#argv + 1] = "tensors"
      return assert(run(argv):match "ERROR SUMMARY: 0 errors", "it gave no summary")
    end
  end
  return nil, "it is not installed"
end

local function one_rank_average()
  local code = [[
    local out = dist.all_reduce(dist.ones(4097), { op = "avg", out = dist.zeros(4097) })
    assert(out:min() == 1, "the last element was not written")]]
  run(job(1, "-e", code))
  return "4097 elements"
end

-- Rank 1 dies while the two are working through a long queue of collectives.
local function death(env)
  local code = [[
    local t, works = dist.all_reduce(dist.zeros(2 ^ 22)), {}
    for i = 1, 500 do works[i] = dist.all_reduce(t, { async = true }) end
    works[3]:wait()
    if dist.rank() == 1 then
      dist.sleep(0.001)
      require("luv").kill(require("luv").os_getpid(), "sigkill")
    end
    local started = dist.now()
    local _, failure = pcall(works[500].wait, works[500])
    local took = dist.now() - started
    assert(failure.kind == "peer_failed" and failure.ranks[1] == 1, failure)
    assert(dist.shrink():all_reduce(dist.ones(3)):sum() == 3)
    print(("survived in %.2f s"):format(took))]]
  return assert(run(job(2, "--keep-going", "-e", code), env, 137):match "survived[^\n]*")
end

local timed_ranks = math.min(#devices, 2) -- ranks that share a GPU take turns, so they are not timed

local function microseconds(...)
  local output = run(job(timed_ranks, ...), { DISTRUN_NCCL_LIBRARY = nccl.library })
  return 1e6 * tonumber(output:match "seconds (%S+)")
end

local function beside_c()
  local script, program =
    top .. "/share/distrun/bench/device_all_reduce.lua", top .. "/libexec/distrun/nccl_all_reduce"
  local ours, theirs = math.huge, math.huge
  for _ = 1, TIMED_ROUNDS do
    local id = os.tmpname()
    ours = math.min(ours, microseconds(script, TIMED_CALLS, TIMED_BYTES))
    theirs = math.min(theirs, microseconds("exec", program, TIMED_CALLS, TIMED_BYTES, id))
  end
  local verdict = ours - theirs <= OVERHEAD_LIMIT_US and "within" or "MORE than"
  return ("Lua %.1f us, C %.1f us: %s %d us apart"):format(ours, theirs, verdict, OVERHEAD_LIMIT_US)
end

local python = os.getenv "PYTHON_EXEC" or "python3"

local function has_torch()
  local probe = { python, "-c", "import torch; assert torch.cuda.is_available()" }
  return dist.run(probe, { timeout = 30 }).code == 0
end

-- Rank 1 of a PyTorch program on NCCL has a fault, for which the report must blame it.
local function torch_fault(fault, kind)
  if not has_torch() then
    return nil, "there is no PyTorch with CUDA"
  end
  local path, script = os.tmpname(), top .. "/share/distrun/tests/gpu_faults.py"
  run(job(3, "--timeout=15", "--report", path, script, fault), nil, 1)
  local cause = dist.json.decode(assert(io.open(path)):read "*a").cause
  os.remove(path)
  assert(cause.kind == kind and table.concat(cause.ranks, ",") == "1", cause.message)
  return cause.message
end

local function beside_torch()
  if not has_torch() then
    return nil, "there is no PyTorch with CUDA"
  end
  local script = top .. "/share/distrun/bench/torch_all_reduce.py"
  return ("%.1f us"):format(microseconds(script, TIMED_CALLS, TIMED_BYTES))
end

print(("%d x %s, distrun %s"):format(#devices, devices[1].name, dist.version))
check("NCCL", 0, function()
  return nccl.available and nccl.version .. ", " .. nccl.library or error(nccl.reason, 0)
end)
check("kernels against the CPU's", 40, kernels_load)
check("one-rank avg", 20, one_rank_average)
check("conformance, 1 rank", 60, conforms, 1, nil, "matrix")
check("conformance, 2 ranks", 100, conforms, 2, nil, "matrix")
check("a rank killed mid-collective", 30, death)
check(("all_reduce of 8 B on %d, beside C"):format(timed_ranks), 40, beside_c)
check("a PyTorch mismatch on NCCL", 60, torch_fault, "mismatch", "mismatch")
check("a PyTorch hang on NCCL", 70, torch_fault, "hang", "timeout")
check("groups and async work, 2 ranks", 60, conforms, 2, nil, "random", 1, 100)
check("non-blocking NCCL, 2 ranks", 60, conforms, 2, { NCCL_COMM_BLOCKING = 0 }, "random", 2, 50)
check("the same, with a rank killed", 30, death, { NCCL_COMM_BLOCKING = 0 })
check("compute-sanitizer", 80, sanitizer)
check("torch.distributed's all_reduce", 50, beside_torch)
check("conformance, 4 ranks", 200, conforms, 4, nil, "matrix")
io.stdout:write(table.concat(failures, "\n"))
os.exit(#failures == 0 and 0 or 1)
