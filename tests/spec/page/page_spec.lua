-- distrun report. tests/interop/page_spec.lua opens the page in a browser.
local dist = require "distrun"
local helper = require "support.helper"
local reports = require "support.reports"

local RELEASED = { "bench-1.json", "check-1.json", "report-1.json" }

describe("report", function()
  it("opens the files of every released format", function()
    local run =
      helper.run(helper.join({ "report", "-o", "-" }, RELEASED), { cwd = "tests/release/formats" })
    assert.matches(
      "<h2>Check</h2>.*<svg.*<h2>Benchmark.*<svg.*<h2>Job</h2>.*Ranks",
      helper.expect(run, 0).stdout
    )
  end)

  it("draws two runs of one benchmark over each other, and another benchmark by itself", function()
    helper.in_folder(function(folder)
      local commands = [[for run in "old barrier" "new barrier" "other reduce"; do set -- $run
        distrun bench $2 -n2 -e8 --iters 1 --json $1.json >/dev/null; done; distrun report old.json new.json other.json -o -]]
      local page = helper.expect(
        helper.shell(commands:gsub("distrun", helper.binary), { cwd = folder }),
        0
      ).stdout
      assert.same(
        { 2, 1 },
        { helper.count(page, "<svg"), helper.count(page, "Time against old.json") }
      )
    end)
  end)

  it("keeps a page for 1,024 ranks under 5 MiB, and all markup as text #unsanitized", function()
    helper.in_folder(function(folder)
      local page = helper.read(reports.write_page(folder, 1024))
      assert.is_true(#page < 5 * 2 ^ 20, #page)
      assert.is_nil(page:find "<img" or page:find "<script" or page:find "<b>")
    end)
  end)

  it("refuses a file with any field of a wrong type, or else shows it", function()
    local page = require "distrun.page"
    helper.in_folder(function(folder)
      for _, name in ipairs(RELEASED) do
        local data = dist.json.decode(helper.read("tests/release/formats/" .. name))
        local function spoil_each(fields)
          for key, value in pairs(fields) do
            for _, wrong in ipairs { dist.json.null, "x", -1, 0, 1e30, {}, { 1 }, true } do
              fields[key] = wrong
              local document, err =
                page.render({ helper.write(folder .. "/a.json", dist.json.encode(data)) }, "")
              assert(document or err:find "a.json ", err)
            end
            fields[key] = value
            if type(value) == "table" then
              spoil_each(value)
            end
          end
        end
        spoil_each(data)
      end
    end)
  end)

  it("does not write over one of its files", function()
    helper.in_folder(function(folder)
      local path = helper.write(folder .. "/a.json", "{}")
      helper.expect(helper.run { "report", path, "-o", path }, 2, "must have another name")
      helper.expect(
        helper.run { "report", path, "-o", "-" },
        2,
        "is not the JSON of a job, a benchmark or a check"
      )
    end)
  end)
end)
