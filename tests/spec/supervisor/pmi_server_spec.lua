-- PMI-1, spoken by a shell, and the stacks of programs. tests/interop has real MPI libraries.
local helper = require "support.helper"
local nodes = require "support.nodes"

local PRELUDE =
  'ask() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }; init() { ask init pmi_version=1; }; '

local function run(script, ...)
  return helper.run(
    helper.join(nodes.on("a,b:2", ...), { "exec", "bash", "-c", PRELUDE .. script })
  )
end

describe("PMI-1", function()
  it("shows all nodes what was put before a barrier", function()
    local job = run [[init; ask put kvsname=x key=k$RANK value=a=$RANK; ask barrier_in
      ask get kvsname=x key=k$(((RANK + 1) % 3)); echo $RANK ${reply#*value=}
      ask get key=absent; [ $RANK = 0 ] && echo $reply; ask finalize]]
    assert.same(
      { "0 a=1", "1 a=2", "2 a=0", "cmd=get_result rc=-1 msg=key_not_found value=unknown" },
      helper.sorted_lines(helper.expect(job, 0).stdout)
    )
  end)

  -- stylua: ignore
  for script, expected in pairs {
    ["init; [ $RANK = 2 ] && ask abort exitcode=256; ask barrier_in"] = "rank 2 aborted MPI with the code 256",
    ["init; [ $RANK = 2 ] || ask barrier_in"] = "rank 2 exited without calling MPI_Finalize",
    ["[ $RANK = 2 ] || { init; ask barrier_in; }"] = "rank 2 exited without calling MPI_Init",
    ["init; ask finalize; [ $RANK = 2 ] || { init; ask barrier_in; }"] = "rank 2 exited without calling MPI_Init",
  } do
    it("ends the job at: " .. script, function()
      helper.expect(run(script, "--keep-going"), 1, "job failed: " .. expected)
    end)
  end

  it("outlives nonsense", function()
    helper.expect(
      run "trap '' PIPE; ask put; ask get; ask x; head -c 200000 /dev/zero >&$PMI_FD 2>&-; true",
      0
    )
  end)
end)

describe("the stack of a program", function()
  local SOURCE = [[
#include <stdio.h>
#include <sys/epoll.h>
int wait_a_second(void) {
  return epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 1000);
}
int main(void) {
  puts("ready"), fflush(stdout);
  return wait_a_second() != 0;
}]]

  local function with_program(body)
    helper.in_folder(function(folder)
      helper.write(folder .. "/a.c", SOURCE)
      helper.expect(helper.shell("cc -g a.c", { cwd = folder }), 0)
      body(folder .. "/a.out")
    end)
  end

  it("has its call and line, also behind a shell", function()
    with_program(function(program)
      local job = helper.run { "-n2", "--time-limit=0.5", "exec", "sh", "-c", "$0; true", program }
      helper.expect(
        job,
        124,
        "ranks 0-1  blocked in epoll_wait()  a.c:4\n    a.c:4: in wait_a_second\n    a.c:8: in main\n"
      )
    end)
  end)

  it("is taken without disturbing its system call", function()
    with_program(function(program)
      local job = helper.start({ "-n1", "exec", program }):expect "ready"
      helper.wait_until(function()
        return helper.run({ "status", tostring(job.pid) }).stdout:find "that a stop would disturb"
      end, "a status that leaves the rank alone", 5)
      helper.expect(job:finish(), 0)
    end)
  end)

  it("is missing for a reason that the report gives", function()
    local job = helper.run(
      { "-n2", "--time-limit=0.2", "exec", "sleep", "9" },
      { env = { DISTRUN_DW_LIBRARY = "/nowhere" } }
    )
    helper.expect(
      job,
      124,
      "note: there is no stack of ranks 0-1, since that needs the package libdw1"
    )
    local traced =
      "import ctypes, time; ctypes.CDLL(None).ptrace(0, 0, 0, 0); print('ready', flush=True); time.sleep(9)"
    job = helper.start { "-n1", "--grace=0", "exec", "/usr/bin/python3", "-S", "-c", traced }
    helper.expect(
      job:expect("ready"):signal("sigterm"):finish(),
      143,
      "since the system forbids ptrace"
    )
  end)
end)
