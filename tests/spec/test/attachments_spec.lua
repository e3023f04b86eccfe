-- What ranks print in a test, and faults that never fire.
local dist = require "distrun"
local helper = require "support.helper"

local function run_spec(text, ...)
  local arguments, run = { ... }, nil
  helper.in_folder(function(folder)
    local path = helper.write(
      folder .. "/a_spec.lua",
      'local with_comms = require("distrun.test").with_comms ' .. text
    )
    run = helper.run(helper.join({ "test" }, arguments, { path }))
  end)
  return run
end

for _, world in ipairs { {}, { "-n2" } } do
  describe("distrun test " .. table.concat(world), function()
    local function report(format)
      local spec =
        [[it("first\1\n", with_comms(function() if dist.rank() == 1 then print "ok 9 <\255>" end end))
        it("second", with_comms(function() if dist.rank() == 0 then io.stderr:write "why" error "no" end end))]]
      return helper.expect(run_spec(spec, "-o", format, unpack(world)), 1).stdout
    end

    it("attaches the ranks' output in JUnit", function()
      local text = report "junit"
      assert.matches(
        "^%s*<testsuites.*first%? .*<system%-out>%[1%] ok 9 &lt;[^\255]+&gt;%s*</system.*second.*%[0%] why",
        text
      )
      assert.is_nil(text:find "[\1\255]")
    end)

    it("attaches it in JSON", function()
      local results = dist.json.decode(report "json")
      assert.matches("^%[1%] ok 9 <", results.successes[1].element.output)
      assert.equal("[0] why\n", results.errors[1].element.output)
    end)

    it("attaches it in TAP", function()
      assert.matches(
        "^ok 1 %- first%? \n# %[1%] ok 9 [^\n]*\nnot ok 2 .*\n# %[0%] why\n1%.%.2\n$",
        report "TAP"
      )
    end)

    it("fails a test whose fault never fires, whatever it expects", function()
      local run = run_spec(
        [[for _, expect in ipairs { false, "error" } do
          it("x", with_comms({ faults = "rank=1,call=9,action=error", expect = expect or nil }, function() dist.barrier() end))
        end]],
        "-o",
        "TAP",
        unpack(world)
      )
      assert.matches(
        "^1%.%.2\n$",
        (helper.expect(run, 1).stdout:gsub("not ok[^\n]*\n", ""):gsub("#[^\n]*\n", ""))
      )
      assert.matches(
        "rank=1,call=9,action=error never fired, since that rank made 1 call",
        run.stdout
      )
    end)
  end)
end

it("what a plain test prints is attached too", function()
  local run = run_spec('it("x", function() print(1, nil) io.write "a" end)', "-o", "json")
  assert.equal("1\tnil\na\n", dist.json.decode(run.stdout).successes[1].element.output)
end)

it("a fault for an attempt that never comes fails its test", function()
  local run =
    run_spec 'it("x", with_comms({ faults = "rank=0,action=kill,attempt=1" }, function() end))'
  assert.matches("there was no attempt 1", helper.expect(run, 1).stdout)
end)

it("a job warns of a fault that never fires", function()
  local run = helper.run_code(2, "dist.barrier()", "--inject=rank=1,call=999,action=kill")
  helper.expect(run, 0, "warning: the fault rank=1,call=999,action=kill never fired")
end)

it("the help of test is whole", function()
  assert.matches("%-Xoutput.*%-%-%[no%-%]defer%-print", helper.run({ "test", "--help" }).stdout)
end)
