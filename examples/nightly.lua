-- A nightly acceptance run: it checks the hosts, measures the healthy ones, and writes one page. The first
-- good night becomes the baseline of the later ones.
--   distrun nightly.lua 'node[1-64]' results [options of distrun bench]
-- The benchmark is a distrun of its own, so an option such as --ssh goes before the script and after it.
local check = require "distrun.check"
local dist = require "distrun"
local uv = require "luv"

local hosts, folder, distrun = arg[1], arg[2], uv.exepath()
assert(folder, "usage: distrun nightly.lua HOSTS FOLDER [options of distrun bench]")
local function path(name)
  return folder .. "/" .. name
end

uv.fs_mkdir(folder, tonumber("777", 8))
local checked = check.hosts { hosts = hosts, json = path "check.json", healthy = path "hosts" }
local files, is_ok = { path "check.json" }, checked.ok

if checked.healthy[1] then
  local command =
    { distrun, "--hostfile", path "hosts", "bench", "--json", path "bench.json", unpack(arg, 3) }
  local has_baseline = uv.fs_stat(path "baseline.json")
  if has_baseline then
    table.insert(command, "--baseline=" .. path "baseline.json")
  end
  os.remove(path "bench.json")
  local measured = dist.run(command)
  io.stderr:write(measured.stderr)
  is_ok = is_ok and measured.code == 0
  files[2] = uv.fs_stat(path "bench.json") and path "bench.json" or nil
  if is_ok and not has_baseline then
    assert(uv.fs_copyfile(path "bench.json", path "baseline.json"))
  end
end

local written = dist.run { distrun, "report", "-o", path "report.html", unpack(files) }
assert(written.code == 0, written.stderr)
print((is_ok and "accepted: " or "not accepted: ") .. path "report.html")
os.exit(is_ok and 0 or 3)
