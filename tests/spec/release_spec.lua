-- What users wrote or stored with release 0.1.0 must keep working. tests/release has that release's
-- examples, and one file of each format as that release wrote it.
local dist = require "distrun"
local helper = require "support.helper"

local FORMATS = helper.root .. "/tests/release/formats/"

local function read_json(path)
  return dist.json.decode(assert(helper.read(path), path))
end

-- Asserts that `current` has every field of `released`, with a value of the same type. So a program
-- that was written to read the released file can also read the current one.
local function assert_has_fields(released, current, path)
  assert.equal(type(released), type(current), path)
  if type(released) == "table" then
    for key, value in pairs(released) do
      assert_has_fields(value, current[key], path .. "." .. key)
    end
  end
end

-- Runs distrun in a fresh folder, and gives the file out.json that it has written there.
local function written_by(command, status, script)
  local written
  helper.in_folder(function(folder)
    helper.write(folder .. "/job.lua", script or "")
    helper.expect(helper.run(helper.words(command), { cwd = folder }), status)
    written = read_json(folder .. "/out.json")
  end)
  return written
end

describe("release 0.1.0", function()
  it("is kept unchanged", function()
    helper.expect(helper.shell "cd tests/release && sha256sum --check --quiet SHA256SUMS", 0)
  end)

  describe("has a working example:", function()
    require "support.examples" "tests/release/examples"
  end)

  it("wrote a job report that is still written the same way", function()
    local released = read_json(FORMATS .. "report-1.json")
    local script = table.concat({
      'local dist = require "distrun"',
      "dist.barrier()",
      'assert(dist.rank() ~= 1, "no data")',
      "dist.barrier()",
    }, "\n")
    local current = written_by("-n 2 --report out.json job.lua", 1, script)
    assert_has_fields(released, current, "report")
    assert.equal(released.version, current.version)
    for name, value in pairs(released.cause) do
      assert.same(value, current.cause[name], name)
    end
    for _, name in ipairs { "rank", "role", "exit_code", "signal", "last_call", "location" } do
      assert.equal(released.ranks[2][name], current.ranks[2][name], name)
    end
  end)

  it("wrote a check that is still written the same way", function()
    local released = read_json(FORMATS .. "check-1.json")
    local current =
      written_by("check -n 3 --inject rank=2,action=corrupt --rounds 3 --json out.json", 3)
    assert_has_fields(released, current, "check")
    assert.equal(released.version, current.version)
    assert.same(released.findings[1].ranks, current.findings[1].ranks)
    assert.equal(released.findings[1].test, current.findings[1].test)
  end)

  it("wrote a benchmark that is still a baseline, and is still written the same way", function()
    local path = FORMATS .. "bench-1.json"
    local command = "bench -n 2 -b 1K -e 1K --iters 1 --tolerance 1e9% --json out.json --baseline "
    local current = written_by(command .. path, 0)
    assert_has_fields(read_json(path), current, "bench")
    assert.equal(1, current.version)
  end)

  it("wrote a checkpoint that still opens", function()
    local tensors, metadata = dist.load(FORMATS .. "checkpoint-1.safetensors")
    assert.same({ { 1, 2 }, { 3, 4.5 } }, tensors.weights:tolist())
    assert.same(
      { "bf16", -3, "12" },
      { tensors.weights.dtype, tensors.count:item(), metadata.step }
    )
  end)
end)
