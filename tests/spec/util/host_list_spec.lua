-- Host lists and host files, and where they put the ranks.
local helper = require "support.helper"
local hosts = require "distrun.util.host_list"

local function listed(text)
  local names = {}
  for i, host in ipairs(assert(hosts.parse(text))) do
    names[i] = host.name .. (host.slots and "*" .. host.slots or "")
  end
  return table.concat(names, " ")
end

local function placed(...)
  local homes = {}
  local run = helper.run(helper.join({ "--dry-run", "--device=cpu", ... }, { "-e", "" }))
  for host in helper.expect(run, 0).stdout:gmatch "host (%S+)," do
    homes[#homes + 1] = host
  end
  return table.concat(homes, " ")
end

describe("a host list", function()
  for text, names in pairs {
    ["n[1,2]"] = "n1 n2",
    ["b4-[09-10]"] = "b4-09 b4-10",
    ["a,b[001,003],c"] = "a b001 b003 c",
    ["r[0-1]_b[0-1]"] = "r0_b0 r0_b1 r1_b0 r1_b1",
    ["n[9-10].lab:2"] = "n9.lab*2 n10.lab*2",
    ["a 2\nb\t3 # three"] = "a*2 b*3",
    ["a slots=0\nb"] = "b",
    ["a,2"] = "a 2",
    ["n1.lab 4 all.q@n1.lab UNDEFINED\nn2 2 gpu@n2 0,1:0,2"] = "n1.lab*4 n2*2",
    ["a 2 me@b 3"] = "a*2 me@b*3",
    ["a:2 ifhn=a-ib binding=user:0,1 user=me\nb slots=2 port=22 username=you"] = "me@a*2 you@b*2",
    ["a:5,b,b,a"] = "a*6 b*2",
    ["me@10.0.0.1:2, [fd00::1]:3,[::1]"] = "me@10.0.0.1*2 fd00::1*3 ::1",
  } do
    it("expands " .. text, function()
      assert.equal(names, listed(text))
    end)
  end

  for text, refusal in pairs {
    ["a port=ssh"] = "'ssh' is not a port",
    ["fd77::1 slots=2"] = "needs brackets",
    ["a user=-oX"] = "is not a host name",
    ["-oX[::1]"] = "is not a host name",
    ["n[1-"] = "is not a host name",
    ["[::1] user=-oX"] = "is not a host name",
    ["n[::1]"] = "malformed range '::1'",
    ["n[3-1]"] = "malformed range '3-1'",
    ["n[1,,2]"] = "malformed range ''",
    ["n[a]"] = "malformed range 'a'",
    ["-oProxyCommand"] = "is not a host name",
    ["a;b"] = "is not a host name",
    ["a:0"] = "the slots must be a whole number from 1, not '0'",
    ["a slot=2"] = "did you mean 'slots'?",
    ["n[1-999999999]"] = "over the limit of 131072 hosts",
    ["n[1-999][1-999]"] = "over the limit of 131072 hosts",
    [" , "] = "it names no host",
  } do
    it("refuses " .. text, function()
      helper.expect(helper.run { "--hosts=" .. text, "-e", "" }, 2, "--hosts: ", refusal)
    end)
  end

  it("fills slots in order, and shares the rest evenly", function()
    assert.equal("a a b", placed("--hosts", "a:2,b"))
    assert.equal("a a b", placed("--hosts", "a:2,b:2,c:2", "-n", 3))
    assert.equal("a a a b b", placed("--hosts", "a,b", "-n", 5))
    assert.equal("a a b b", placed("--hosts", "a,b", "--nproc-per-node", 2))
    helper.expect(helper.run { "--hosts=a:2", "-n3", "-e", "" }, 2, "3 ranks do not fit the 2 free")
  end)
end)

describe("a host file", function()
  for style, text in pairs {
    ["of Open MPI"] = "# lab\n\na slots=2 max_slots=8  # the big one\nb\tslots = 1\n",
    ["of Hydra"] = "a:2\nb:1",
    ["of DeepSpeed, saved on Windows"] = "\239\187\191a slots=2\r\n\r\nb slots=1\r\n",
    ["of PBS"] = "a\na\nb\n",
    ["from PowerShell"] = "\255\254" .. ("a:2\r\nb\r\n"):gsub(".", "%0\0"),
  } do
    it(style .. " is read", function()
      helper.in_folder(function(folder)
        assert.equal("a a b", placed("--hostfile", helper.write(folder .. "/hosts", text)))
      end)
    end)
  end

  it("that is wrong is refused with its line", function()
    helper.in_folder(function(folder)
      local path = helper.write(folder .. "/hosts", "a\n\nb slots=many\n")
      helper.expect(helper.run { "--hostfile", path, "-e", "" }, 2, path .. ": line 3: the slots")
      helper.expect(helper.run { "--hostfile", folder .. "/no", "-e", "" }, 2, "No such file")
      helper.expect(helper.run { "--hostfile", folder, "-e", "" }, 2, "Is a directory")
    end)
  end)
end)

for names, folded in pairs {
  ["n3 n1 n2 n10 n9"] = "n[1-3,9-10]",
  ["a n08 n09 n10 n8 a"] = "a,n[8,08-10]",
  ["r1n1.x r2n1.x r1n2.x"] = "r1n[1-2].x,r2n1.x",
} do
  it("names fold into " .. folded, function()
    assert.equal(folded, require("distrun.util.host_list").fold(helper.words(names)))
  end)
end
