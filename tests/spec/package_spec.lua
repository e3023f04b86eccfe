-- The archive of scripts/package, and scripts/gpu-check on it.
local doubles = require "support.doubles"
local helper = require "support.helper"

describe("the archive #unsanitized", function()
  local archive

  setup(function()
    local env = { DISTRUN_BUILD_DIR = helper.build }
    archive = helper.expect(helper.shell("scripts/package", { env = env }), 0).stdout:match "[^\n]+"
  end)

  it("is under 20 MiB and has the licences", function()
    assert.is_true(#helper.read(archive) < 20 * 2 ^ 20)
    local files = helper.shell('tar -tzf "$ARCHIVE"', { env = { ARCHIVE = archive } }).stdout
    for _, name in ipairs {
      "libluajit-5.1-dev",
      "libuv1-dev",
      "lua-busted",
      "lua-penlight",
      "libgloo0",
    } do
      assert.matches("/licences/" .. name .. "\n", files, 1, true)
    end
    assert.not_matches("double", files)
  end)

  it("runs a job, the conformance suite and busted in a root that holds only libc", function()
    if helper.shell("unshare -Urm true").code ~= 0 then
      pending "it needs user namespaces"
    end
    helper.in_folder(function(root)
      local spec =
        "it('adds', require('distrun.test').with_comms(function() assert.equal(2, dist.all_reduce(1)) end))"
      helper.write(root .. "/a_spec.lua", spec)
      local command = [[set -e
        mkdir "$ROOT/proc" "$ROOT/dev" "$ROOT/my tools"
        tar -C "$ROOT/my tools" --strip-components=1 -xzf "$ARCHIVE"
        cp -L --parents $(ldd "$0" | grep -oP '/\S*/(libc|libm|ld-linux\S*)\.so\S*') "$ROOT"
        unshare -Urm bash -ec '
          mount --rbind /proc "$ROOT/proc"
          mount --rbind /dev "$ROOT/dev"
          run() { env -i "$(command -v chroot)" "$ROOT" "/my tools/bin/distrun" "$@"; }
          run -n 4 "/my tools/share/doc/distrun/examples/hello.lua"
          run -n 4 "/my tools/share/distrun/tests/conformance.lua" matrix
          run -n 2 --backend gloo "/my tools/share/distrun/tests/conformance.lua" random 1 50
          run test /a_spec.lua']]
      local env = { ROOT = root, ARCHIVE = archive, PATH = os.getenv "PATH" .. ":/usr/sbin" }
      local output = helper.expect(helper.shell(command, { env = env }), 0).stdout
      assert.equal(4, helper.count(output, "the sum is 10\n"))
      assert.matches("calls conform on shm\n.*on gloo\n.*1 success / 0 failures", output)
    end)
  end)

  local function gpu_check(env)
    env.DISTRUN_BUILD_DIR, env.PYTHON_EXEC = helper.build, "false"
    return helper.shell("scripts/gpu-check", { env = env })
  end

  it("ends gpu-check with 75 when there is no GPU", function()
    assert.matches("^There is no GPU: ", helper.expect(gpu_check(doubles.env(0)), 75).stdout)
  end)

  it("fails gpu-check on a broken driver", function()
    helper.expect(gpu_check(doubles.env(1, "cuInit=803")), 1, "fails to start")
  end)

  it("names the failed rows of gpu-check", function()
    local run = helper.expect(gpu_check(doubles.env(1, "ncclCommInitRank=3")), 1)
    assert.matches("\nconformance, 2 ranks +FAILED.*ncclCommInitRank failed", run.stdout)
  end)
end)
