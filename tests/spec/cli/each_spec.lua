-- distrun each.
local helper = require "support.helper"
local nodes = require "support.nodes"

describe("each", function()
  it("folds equal output under host ranges", function()
    local command = "echo same; echo line; [ $RANK != 2 ] || { printf odd; echo why >&2; exit 4; }"
    local run = helper.run(nodes.on("node[1-4]:8,login", "each", command))
    assert.equal(
      "node[1-2,4],login: same\nnode[1-2,4],login: line\nnode3: same\nnode3: line\nnode3: odd\n",
      helper.expect(run, 4, "node3: why\nnode3: exited with status 4\n").stdout
    )
  end)

  it("passes several words on as they are", function()
    assert.equal(
      "a: -n $x; y\n",
      helper.run(nodes.on("a", "each", "printf", "%s %s", "-n", "$x; y")).stdout
    )
  end)

  it("has a row for a host that is unreachable, lost, slow or without the program", function()
    local run = helper.run(nodes.on("a,unreachable,b", "each", "echo", "up"))
    assert.equal("a,b: up\n", helper.expect(run, 255, "unreachable: cannot start distrun").stdout)
    local command = "[ $RANK = 0 ] || kill -9 $(ps -o ppid= $PPID); echo up"
    run = helper.run(nodes.on("a,b", "each", command), { patience = 5 })
    assert.equal("a: up\n", helper.expect(run, 255, "b: the host was lost").stdout)
    helper.expect(
      helper.run(nodes.on("a", "--timeout=2", "each", "sleep", "100")),
      124,
      "a: did not end within the timeout"
    )
    helper.expect(helper.run(nodes.on("a", "each", "/no/such", "x")), 127, "a: cannot run /no/such")
  end)

  it("gives way to a script of its name, as the other new commands do", function()
    helper.in_folder(function(folder)
      for _, name in ipairs { "each", "report", "top" } do
        helper.write(folder .. "/" .. name, "print(...)")
        assert.equal("x\n", helper.run({ name, "x" }, { cwd = folder }).stdout)
      end
    end)
  end)
end)
