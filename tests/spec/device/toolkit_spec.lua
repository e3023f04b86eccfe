-- Checks our declarations and our PTX against the installed CUDA toolkit.
local helper = require "support.helper"

local TOOLKIT = os.getenv "CUDA_HOME" or "/usr/local/cuda"

local function shell(command, needed)
  if not helper.read(TOOLKIT .. needed) then
    pending("it needs " .. TOOLKIT .. needed)
  end
  local run
  helper.in_folder(function(folder)
    run = helper.shell(
      command,
      { env = { TOOLKIT = TOOLKIT, OUT = folder .. "/out", BUILD = helper.build } }
    )
  end)
  return run
end

describe("the CUDA toolkit #unsanitized", function()
  local COMPILE =
    [[cc -std=c11 -Werror -I"$TOOLKIT/include" -Isrc -o "$OUT" -L"$TOOLKIT/lib64/stubs" \
    -L"$TOOLKIT/lib64" -xc - -lcuda -l:libnccl.so.2 -Wl,--allow-shlib-undefined]]

  it("has the declarations and symbols that we use", function()
    helper.expect(shell(COMPILE .. " <tests/toolkit/declarations.c", "/include/nccl.h"), 0)
  end)

  it("has those of cuBLAS", function()
    helper.expect(shell(COMPILE .. " -lcublas <tests/toolkit/cublas.c", "/include/cublas_v2.h"), 0)
  end)

  it("would refuse a wrong declaration", function()
    local wrong = [[sed 's/^CUDA_FUNCTIONS(X)/X(cuInit, (long))/' tests/toolkit/declarations.c | ]]
    helper.expect(shell(wrong .. COMPILE, "/include/nccl.h"), 1, "incompatible")
  end)

  it("finds vectors in our kernels, and no spills", function()
    local command = [[grep -c 'ld.global.v[24]' "$BUILD/kernels.ptx" &&
      "$TOOLKIT/bin/ptxas" -v -arch sm_90 -o "$OUT" "$BUILD/kernels.ptx"]]
    local run = helper.expect(shell(command, "/bin/ptxas"), 0)
    assert.is_true(tonumber(run.stdout) >= 20)
    assert.equal(4, helper.count(run.stderr, " 0 bytes stack frame, 0 bytes spill stores"))
  end)

  for _, target in ipairs { "sm_80" } do
    it("assembles our PTX for " .. target, function()
      local command = [["$TOOLKIT/bin/ptxas" -Werror -arch %s -o "$OUT" "$BUILD/kernels.ptx"]]
      helper.expect(shell(command:format(target), "/bin/ptxas"), 0)
    end)
  end
end)
