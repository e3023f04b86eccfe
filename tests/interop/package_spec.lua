-- What scripts/package has made, and scripts/gpu-check on the archive.
local doubles = require "support.doubles"
local helper = require "support.helper"

local function find(pattern)
  return helper
    .expect(helper.shell("ls " .. helper.build .. "/" .. pattern), 0).stdout
    :match "[^\n]+"
end

local function shell(command, folder, env)
  return helper.expect(
    helper.shell("set -e; " .. command, { cwd = folder, env = env, patience = 5 }),
    0
  ).stdout
end

for name, install in pairs {
  ["distrun-*.whl"] = 'python3 -m venv usr; usr/bin/pip install --no-index "$PACKAGE"',
  ["distrun_*.deb"] = 'dpkg-deb --extract "$PACKAGE" .',
} do
  it(name .. " runs a job on two nodes, a spec, and the links", function()
    helper.in_folder(function(folder)
      shell(install, folder, { PACKAGE = find(name) })
      local output = shell(
        [[PATH=$PWD/usr/bin:$PWD/usr/share/distrun/compat:$PATH; cd usr/share/doc/distrun/examples
        distrun --hosts node1,node2 hello.lua
        distrun test
        mpirun -np 2 all_reduce_perf -b 8 -e 8]],
        folder
      )
      assert.matches("sum is 3.*6 successes.*Avg bus bandwidth", output)
    end)
  end)
end

-- Each host has a /run/hosts/disk of its own.
it("a host without distrun gets a copy, and another only if that is damaged", function()
  helper.in_folder(function(folder)
    local ssh = helper.write(
      folder .. "/ssh",
      '#!/bin/sh\nhost=$1; shift; echo $host >> "$0.log"\n'
        .. 'exec ssh -T $host "export XDG_CACHE_HOME=/run/hosts/disk/cache; $*"'
    )
    local output = shell(
      [[chmod +x ssh; mkdir '/run/hosts/disk/my tools'; cd '/run/hosts/disk/my tools'
      tar --strip-components=1 -xzf "$ARCHIVE"; cd /
      for run in 1 2 3; do
        [ $run != 3 ] || ssh node1 'truncate -s 100 /run/hosts/disk/cache/distrun/*/*.so'
        '/run/hosts/disk/my tools/bin/distrun' --ssh "$SSH" --hosts node1,node2 \
          -e 'print(dist.all_reduce(dist.ones(1e6)):mean(), require("luv").exepath())'
        wc -l < "$SSH.log"
      done]],
      folder,
      { ARCHIVE = find "distrun-*.tar.gz", SSH = ssh }
    )
    assert.equal(6, helper.count(output, "2\t/run/hosts/disk/cache/distrun/%x+/distrun\n"))
    assert.matches("\n6\n.*\n8\n.*\n12\n$", output)
  end)
end)

it("a copy that is too slow is named as the reason why a host has not joined", function()
  helper.in_folder(function(folder)
    -- This ssh finds no distrun, and then never takes the copy.
    local ssh = "#!/bin/sh\ncase $2 in *mktemp*) exec sleep 100;; esac; exit 117"
    helper.write(folder .. "/ssh", ssh)
    shell("chmod +x ssh", folder)
    local job = helper.run { "--ssh", folder .. "/ssh", "--hosts=node1", "--timeout=2", "-e", "" }
    helper.expect(job, 1, "distrun was missing on node1, and its copy over ssh may be slow")
  end)
end)

describe("the archive", function()
  local archive = find "distrun-*.tar.gz"

  it("is under 20 MiB and has the licences", function()
    assert.is_true(#helper.read(archive) < 20 * 2 ^ 20)
    local files = helper.shell('tar -tzf "$ARCHIVE"', { env = { ARCHIVE = archive } }).stdout
    for _, name in ipairs {
      "libluajit-5.1-dev",
      "libuv1-dev",
      "lua-busted",
      "lua-penlight",
      "gloo",
    } do
      assert.matches("/licences/" .. name .. "\n", files, 1, true)
    end
    assert.not_matches("double", files)
  end)

  -- The stand-in for ssh needs a shell, so the two nodes meet as under torchrun.
  it("runs everything in a root that holds only glibc 2.28", function()
    helper.in_folder(function(root)
      local spec =
        "it('adds', require('distrun.test').with_comms(function() assert.equal(2, dist.all_reduce(1)) end))"
      helper.write(root .. "/a_spec.lua", spec)
      local command = [[mkdir "$ROOT/proc" "$ROOT/dev" "$ROOT/my tools"
        tar -C "$ROOT/my tools" --strip-components=1 -xzf "$ARCHIVE"
        cp -a build/tools/glibc/*/sysroot/lib64 "$ROOT"
        test -f "$ROOT/lib64/libc-2.28.so"
        unshare -m bash -ec '
          mount --rbind /proc "$ROOT/proc"
          mount --rbind /dev "$ROOT/dev"
          run() { env -i "$(command -v chroot)" "$ROOT" "/my tools/bin/distrun" "$@"; }
          run -n 4 "/my tools/share/doc/distrun/examples/hello.lua"
          suite=("/my tools/share/distrun/tests/conformance.lua" random 1 300)
          run -n 4 "${suite[0]}" matrix
          nodes=(--nnodes 2 --master-addr 127.0.0.1 --master-port $PORT --nproc-per-node 2)
          run "${nodes[@]}" --node-rank 1 "${suite[@]}" &
          run "${nodes[@]}" --node-rank 0 "${suite[@]}"
          wait $!
          run test /a_spec.lua
          run bench -b 8 -e 8
          echo "dist.all_reduce(21)" | run repl -n 2']]
      local output = shell(
        command,
        nil,
        { ROOT = root, ARCHIVE = archive, PORT = require("distrun").free_port() }
      )
      assert.equal(4, helper.count(output, "the sum is 10\n"))
      assert.matches(
        "calls conform on shm\n.*on gloo\n.*1 success / 0 failures.*all_reduce.*%[0%-1%] 42",
        output
      )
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
