-- What ranks on other hosts get from the caller, and the hosts that schedulers name.
local dist = require "distrun"
local helper = require "support.helper"
local nodes = require "support.nodes"

describe("a rank on another host", function()
  local function variables_there(env, ...)
    local run = helper.run(helper.join(nodes.on("a", ...), { "exec", "env" }), { env = env })
    local found = {}
    for name, value in helper.expect(run, 0).stdout:gmatch "([^\n=]+)=([^\n]*)" do
      found[name] = env[name] and value
    end
    return found
  end

  it("gets the settings of programs and libraries", function()
    local env = {}
    for _, name in
      ipairs(helper.words [[LD_LIBRARY_PATH PYTHONHASHSEED TORCH_DISTRIBUTED_DEBUG HF_HOME
      PYTORCH_ALLOC_CONF TOKENIZERS_PARALLELISM CUDA_DEVICE_MAX_CONNECTIONS OMP_NUM_THREADS FI_PROVIDER
      NCCL_IB_PKEY DISTRUN_NCCL_LIBRARY]])
    do
      env[name] = "7"
    end
    assert.same(env, variables_there(env))
  end)

  it("has its folder in PWD", function()
    assert.same({ PWD = helper.root }, variables_there { PWD = "/" })
  end)

  it("gets credentials and what describes a host only by name", function()
    local env =
      { HF_TOKEN = "t", DISTRUN_SECRET = "s", HIP_VISIBLE_DEVICES = "1", MY_A = "a", MY_B = "b" }
    assert.same({}, variables_there(env))
    assert.same(
      { HF_TOKEN = "t", MY_A = "a", MY_B = "b" },
      variables_there(env, "--env=HF_TOKEN", "--env=MY_*")
    )
  end)

  it("runs the caller's Python in the caller's folder, or else there is one warning", function()
    helper.need_namespaces()
    helper.in_folder(function(folder)
      dist.run { "mkdir", "-p", folder .. "/own/bin" }
      dist.run { "ln", "-s", "/usr/bin/python3", folder .. "/own/bin/python3" }
      helper.write(folder .. "/where.py", "import os, sys; print(sys.executable, os.getcwd())")
      -- Each host has a PATH of its own, and all but `a` lack the caller's folder.
      helper.write(
        folder .. "/ssh",
        ([[
        export PATH=/usr/bin:/bin; cd /
        [ $1 = a ] && exec sh -c "$2"
        exec unshare -Urm sh -c "mount -t tmpfs none %s/own && $2"]]):format(folder)
      )
      local run = helper.run({
        "--ssh",
        "sh " .. folder .. "/ssh",
        "--iface=lo",
        "--hosts=a,b,c",
        "--tag",
        folder .. "/where.py",
      }, { cwd = folder .. "/own", env = { PATH = folder .. "/own/bin:/usr/bin:/bin" } })
      assert.matches(
        ("[0] %s/own/bin/python3 %s/own\n"):format(folder, folder),
        run.stdout,
        1,
        true
      )
      local warning =
        "distrun: warning: on b, c, %s/own/bin/python3 is missing, so ranks run /usr/bin/python3\n"
      assert.equal(warning:format(folder), run.stderr)
      dist.run { "mkdir", folder .. "/own/work" }
      run = helper.run(
        { "--ssh", "sh " .. folder .. "/ssh", "--iface=lo", "--hosts=a,b", "exec", "true" },
        { cwd = folder .. "/own/work" }
      )
      assert.equal(
        ("distrun: warning: on b, %s/own/work is missing, so ranks start in /\n"):format(folder),
        run.stderr
      )
    end)
  end)
end)

describe("a scheduler's host file", function()
  for variable, text in pairs {
    PBS_NODEFILE = "a\na\nb\n",
    LSB_DJOB_HOSTFILE = "a\na\nb\n",
    PE_HOSTFILE = "a 2 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n",
  } do
    it("in " .. variable .. " gives the job its hosts, unless it is --standalone", function()
      helper.in_folder(function(folder)
        local options = { env = { [variable] = helper.write(folder .. "/hosts", text) } }
        local job =
          { "--ssh", nodes.ssh, "--iface=lo", "-n3", "exec", "sh", "-c", "echo $GROUP_RANK" }
        assert.same({ "0", "0", "1" }, helper.sorted_lines(helper.run(job, options).stdout))
        assert.equal("0\n0\n0\n", helper.run(helper.join({ "--standalone" }, job), options).stdout)
      end)
    end)
  end
end)

describe("a launcher that distrun cannot join", function()
  it("gets a warning once it shows several processes", function()
    local function warning(env, ...)
      return helper.run(helper.join({ ... }, { "-e", "" }), { env = env }).stderr
    end
    assert.matches("has set PALS_RANKID=1, so each of its processes", warning { PALS_RANKID = "1" })
    assert.matches("has set PMI_RANK=0", warning { PMI_RANK = "0", PMI_SIZE = "2" })
    assert.equal("", warning { PMI_RANK = "0", PMI_SIZE = "1" })
    assert.equal("", warning({ PMIX_RANK = "1" }, "--launcher=none"))
  end)
end)
