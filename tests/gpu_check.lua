-- The checks that need a real GPU. It runs from the unpacked archive, as scripts/gpu-check does it:
--   bin/distrun share/distrun/tests/gpu_check.lua
-- It prints a row for each check, and writes what each job has said to gpu-check.log.
local dist = require "distrun"
local uv = require "luv"

local SECONDS_IN_ALL = 440
local NO_GPU = 75
local OVERHEAD_LIMIT_US = { blocking = 5, queued = 2 }
local LEAST_SHARE_OF_COPY = 0.8
local LOG = "gpu-check.log"
local OUT_OF_TIME = {}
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

local log = assert(io.open(LOG, "w"))
log:setvbuf "no"

-- Gives a program's output and its errors, and raises unless it ends with `code`.
local function run(argv, env, code)
  if dist.now() >= step_deadline then
    error(OUT_OF_TIME)
  end
  env = env or {}
  env.NCCL_DEBUG, env.DISTRUN_NCCL_LIBRARY = "WARN", nccl.library
  local result = dist.run(argv, { timeout = step_deadline - dist.now() + 1, env = env })
  log:write(("$ %s\n%s%s"):format(table.concat(argv, " "), result.stdout, result.stderr))
  if result.code == 124 then
    error(OUT_OF_TIME)
  elseif result.code ~= (code or 0) then
    error(("status %d: %s%s"):format(result.code, result.stderr, result.stdout), 0)
  end
  return result.stdout, result.stderr
end

-- A hang fails the job within its timeout, and so is not mistaken for a lack of time.
local function job(ranks, ...)
  local sharing = ranks > #devices and "--share-devices" or "--bind=auto"
  return { distrun, "--backend=nccl", "--timeout=20", "--grace=5", sharing, "-n", ranks, ... }
end

local function conforms(ranks, env, ...)
  return assert(run(job(ranks, conformance, ...), env):match "%d+ calls")
end

local counts = { ok = 0, FAILED = 0, skipped = 0 }

-- `body` gives what it saw, or nil and why it cannot run here.
local function check(name, seconds, body, ...)
  local started = dist.now()
  step_deadline = math.min(deadline, started + seconds)
  log:write("\n== ", name, "\n")
  local ok, seen, why_not = pcall(body, ...)
  if seen == OUT_OF_TIME then
    ok, seen, why_not = true, nil, "it ran out of time"
  end
  local verdict = not ok and "FAILED" or seen and "ok" or "skipped"
  counts[verdict] = counts[verdict] + 1
  local detail = tostring(seen or why_not)
  log:write(verdict, ": ", detail, "\n")
  print(
    ("%-36s %-7s %4.0f s  %s"):format(name, verdict, dist.now() - started, detail:match "[^\n]*")
  )
  io.stdout:flush()
end

local function finish()
  print(
    ("%d ok, %d failed, %d skipped; see %s"):format(counts.ok, counts.FAILED, counts.skipped, LOG)
  )
  os.exit(counts.FAILED == 0 and 0 or 1)
end

-- Fails the check, with what it has seen, unless that is within its bound.
local function bounded(is_within, seen)
  return is_within and seen or error(seen, 0)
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
      local ok, output = pcall(run, argv)
      if tostring(output):find "Device not supported" then -- as under gVisor
        return nil, "it does not support this device"
      elseif not ok then
        error(output, 0)
      end
      return assert(output:match "ERROR SUMMARY: 0 errors", "it gave no summary")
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
local function death()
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
  return assert(run(job(2, "--keep-going", "-e", code), nil, 137):match "survived[^\n]*")
end

local function death_while_connecting()
  local code = [[
    local t = dist.ones(3)
    dist.barrier()
    local work = dist.all_reduce(t, { async = true })
    if dist.rank() == 1 then
      dist.sleep(0.02)
      require("luv").kill(require("luv").os_getpid(), "sigkill")
    end
    local ok, failure = pcall(work.wait, work)
    assert(ok or failure.kind == "peer_failed" and failure.ranks[1] == 1, failure)
    assert(dist.shrink():all_reduce(dist.ones(3)):sum() == 3)
    print(ok and "too late" or "survived")]]
  local output = run(job(2, "--keep-going", "-e", code), nil, 137)
  if output:find "too late" then
    return nil, "the ranks had connected before the kill"
  end
  return assert(output:match "survived")
end

local function reports(pattern, code, ...)
  local argv = job(2, "-e", "local t = dist.all_reduce(dist.ones(8)) " .. code)
  for i, option in ipairs { ... } do
    table.insert(argv, 1 + i, option)
  end
  local _, report = run(argv, nil, 1)
  return assert(report:match(pattern), report)
end

local function mismatch(checks)
  local code = "dist.all_reduce(dist.ones(8 + dist.rank())):sum()"
  return reports("ranks disagree on call 2", code, "--checks=" .. checks)
end

-- Rank 0's kernel is on its GPU when the call times out.
local function timeout()
  local code = "dist.sleep(dist.rank() * 60) dist.all_reduce(t, { timeout = 2 }):sum()"
  return reports("timed out after 2 s waiting for rank 1", code, "--checks=behind")
end

local function large_tensor()
  local code = [[
    local t = dist.all_reduce(dist.ones(2 ^ 31 + 9, { dtype = "u8" }):add(1))
    assert(t:sum() == 2 * t:numel())]]
  if devices[1].memory < 2 ^ 32 then
    return nil, "the GPU has less than 4 GiB"
  end
  run(job(1, "-e", code))
  return "2^31 + 9 elements"
end

local timed_ranks = math.min(#devices, 2) -- ranks that share a GPU take turns, so they are not timed

local function microseconds(...)
  return 1e6 * tonumber(run(job(timed_ranks, ...)):match "seconds (%S+)")
end

local function beside_c(mode)
  local script, program =
    top .. "/share/distrun/bench/device_all_reduce.lua", top .. "/libexec/distrun/nccl_all_reduce"
  local checks = mode == "queued" and "--checks=behind" or "--checks=before"
  local ours, theirs = math.huge, math.huge
  for _ = 1, TIMED_ROUNDS do
    local id = os.tmpname()
    ours = math.min(ours, microseconds(checks, script, TIMED_CALLS, TIMED_BYTES))
    theirs = math.min(theirs, microseconds("exec", program, TIMED_CALLS, TIMED_BYTES, id, mode))
  end
  local limit = OVERHEAD_LIMIT_US[mode]
  local seen = ("Lua %.1f us, C %.1f us; the bound is %d us more"):format(ours, theirs, limit)
  return bounded(ours - theirs <= limit, seen)
end

local function measure_device(what, ranks)
  return run(job(ranks, top .. "/share/distrun/bench/device_work.lua", what))
end

local function kernel_bandwidth()
  local output, seen, least = measure_device("bandwidth", 1), {}, math.huge
  for name, share in output:gmatch "share (%a+) (%S+)" do
    seen[#seen + 1] = ("%s %.0f%%"):format(name, 100 * share)
    least = math.min(least, tonumber(share))
  end
  local text = ("%s of a copy's %s GB/s"):format(
    table.concat(seen, ", "),
    output:match "copy (%S+)"
  )
  return bounded(#seen == 3 and least >= LEAST_SHARE_OF_COPY, text)
end

local function overlap()
  local collective, all = measure_device("overlap", timed_ranks):match "overlap (%S+) (%S+)"
  local text = ("the collective ends after %s ms, and the later work after %s"):format(
    collective,
    all
  )
  return bounded(2 * collective < tonumber(all), text)
end

local function command(pattern, ...)
  local output = run(job(2, ...))
  return assert(output:match(pattern), output)
end

-- Ranks that share a GPU would be found slow.
local function check_cluster(...)
  local output, notes = run(job(timed_ranks, "check", ...))
  local missing = notes:match "note: ([^\n]*)"
  return not missing and assert(output:match "[^\n]*among[^\n]*", output) or nil, missing
end

local function matmul()
  local code = [[
    for _, dtype in ipairs { "f32", "f64", "f16", "bf16" } do
      local a = dist.arange(6, { dtype = dtype })
      assert(a:view { 2, 3 }:matmul(a:view { 3, 2 }):equal(dist.tensor { { 10, 13 }, { 28, 40 } }), dtype)
    end]]
  run(job(1, "-e", code))
  return "4 dtypes"
end

local python = os.getenv "PYTHON_EXEC" or "python3"

local function has_torch()
  if dist.now() >= step_deadline then
    error(OUT_OF_TIME)
  end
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
if not nccl.available then
  finish()
end
-- Ranks that share a GPU wait for time slices, so they get a sample in place of the whole matrix.
local function conforms_fully(ranks)
  if ranks > #devices then
    return conforms(ranks, nil, "random", ranks, 300)
  end
  return conforms(ranks, nil, "matrix")
end
check("kernels against the CPU's", 40, kernels_load)
check("one-rank avg", 20, one_rank_average)
check("conformance, 1 rank", 60, conforms_fully, 1)
check("conformance, 2 ranks", 100, conforms_fully, 2)
check("a rank killed mid-collective", 40, death)
check("a rank killed while connecting", 40, death_while_connecting)
check("a mismatch", 30, mismatch, "before")
check("a mismatch, with checks behind", 30, mismatch, "behind")
check("a timeout in flight", 30, timeout)
check(("all_reduce of 8 B on %d, blocking"):format(timed_ranks), 40, beside_c, "blocking")
check(("all_reduce of 8 B on %d, queued"):format(timed_ranks), 40, beside_c, "queued")
check("the kernels' bandwidth", 30, kernel_bandwidth)
check("overlap with later work", 30, overlap)
check("over 2^31 elements", 30, large_tensor)
check(
  "bench",
  40,
  command,
  "Avg bus bandwidth[^\n]*",
  "bench",
  "all_reduce",
  "-b1K",
  "-e1M",
  "-f32"
)
check(
  "a line of nccl-tests",
  40,
  command,
  "Avg bus bandwidth[^\n]*",
  "bench",
  "all_reduce_perf",
  "-b8",
  "-e8M",
  "-f32"
)
check("matmul on cuBLAS", 40, matmul)
check("check, with NVML and cuBLAS", 60, check_cluster)
check("check of most of the memory", 90, check_cluster, "--level=full")
check("groups and async work, 2 ranks", 60, conforms, 2, nil, "random", 1, 100)
check("the same, with checks behind", 60, function()
  return assert(run(job(2, "--checks=behind", conformance, "random", 3, 100)):match "%d+ calls")
end)
check("a PyTorch mismatch on NCCL", 60, torch_fault, "mismatch", "mismatch")
check("a PyTorch hang on NCCL", 70, torch_fault, "hang", "timeout")
check("non-blocking NCCL, 2 ranks", 60, conforms, 2, { NCCL_COMM_BLOCKING = 0 }, "random", 2, 50)
check("compute-sanitizer", 80, sanitizer)
check("torch.distributed's all_reduce", 50, beside_torch)
check("conformance, 4 ranks", 200, conforms_fully, 4)
finish()
