-- Tensors on the CPU: their constructors, their methods, their memory, and misuse.
local dist = require "distrun"
local ffi = require "ffi"
local helper = require "support.helper"
local raises = require "support.raises"
local reference = require "conformance.reference"

describe("a tensor", function()
  it("has a shape, a dtype and a device", function()
    local t = dist.tensor({ { 1, 2, 3 }, { 4, 5, 6 } }, { dtype = "torch.float64", device = "cpu" })
    assert.same(
      { { 2, 3 }, "f64", "cpu", 6, 48 },
      { t.shape, t.dtype, t.device, t:numel(), t:nbytes() }
    )
    assert.equal(9, t:set(2, 1, 9):get(2, 1))
    assert.same({ { 1, 2, 3 }, { 9, 5, 6 } }, t:tolist())
    assert.equal("tensor({2, 3}, f64, cpu) [1, 2, 3, 9, 5, 6]", tostring(t))
    assert.same({ {}, 7, { 0 }, { {}, {} } }, {
      dist.tensor(7).shape,
      dist.tensor(7):item(),
      dist.tensor({}).shape,
      dist.ones({ 2, 0 }):tolist(),
    })
  end)

  for _, dtype in ipairs { unpack(reference.DTYPES, 1, 12) } do -- The others cannot count to 99.
    it("computes in " .. dtype, function()
      local options = { dtype = dtype }
      local t = dist.arange(100, options)
      assert.same({ 4950, 0, 99 }, { t:sum(), t:min(), t:max() })
      local small = t:narrow(2, 3):clone()
      assert.same({ 7, 13, 23 }, small:mul(small):mul(2):add(4):add(dist.ones(3, options)):tolist())
      assert.same({ 1, 2, 3 }, t:narrow(2, 3):to("f64"):tolist())
      assert.is_true(dist.from_bytes(t:bytes(), options):equal(t))
      assert.is_true(dist.zeros(3, options):fill(5):equal(dist.full(3, 5, options)))
      assert.is_false(small:equal(dist.zeros(3, options)))
    end)
  end

  it("rounds to f16 and bf16 as the reference does", function()
    for _, dtype in ipairs { "f16", "bf16" } do
      local values, expected = {}, {}
      for bits = 0, dtype == "f16" and 0x7bff or 0x7f7e, 3 do -- each value, and a tie and near-ties above it
        local low, high = reference.from_half(dtype, bits), reference.from_half(dtype, bits + 1)
        for _, share in ipairs { 0, 0.49, 0.5, 0.51 } do
          values[#values + 1] = dist.tensor(low + (high - low) * share):item() * (-1) ^ bits
          expected[#values] = reference.to_half(dtype, values[#values])
        end
      end
      local halves = dist.tensor(values):to(dtype)
      assert.is_true(
        halves:bytes() == ffi.string(ffi.new("uint16_t[?]", #expected, expected), 2 * #expected)
      )
      assert.is_true(halves:to("f32"):to(dtype):equal(halves))
    end
    assert.same({ math.huge, -math.huge }, dist.tensor({ 65520, -1e9 }, { dtype = "f16" }):tolist())
  end)

  it("wraps integers, and keeps all 64 bits", function()
    assert.same({ -128, 44, -1 }, dist.tensor({ 128, 300, -1.9 }, { dtype = "i8" }):tolist())
    local odd = helper.integer "9007199254740993LL"
    local big = dist.tensor({ 2 ^ 53, odd, -odd }, { dtype = "i64" })
    assert.equal(
      "9.007199254741e+15 9007199254740993LL -9007199254740993LL",
      ("%s %s %s"):format(unpack(big:tolist()))
    )
    assert.equal(
      "18446744073709551615ULL",
      tostring(dist.zeros(1, { dtype = "u64" }):add(-1):item())
    )
  end)

  it("gives NaN for min and max if any element is one, whatever its bits", function()
    for _, t in ipairs {
      dist.tensor { 0 / 0, 1 },
      dist.tensor { 1, 0 / 0 },
      dist.from_bytes(("\255"):rep(8), { dtype = "f64" }),
    } do
      assert.equal("nan nan", t:min() .. " " .. t:max())
      assert.is_false(t:equal(t))
    end
  end)

  it("compares shapes and values", function()
    local t = dist.tensor { 1, 100, math.huge }
    assert.is_true(t:allclose(dist.tensor { 1, 100.0005, math.huge }))
    assert.is_false(t:allclose(dist.tensor { 1, 100.01, math.huge }))
    assert.is_false(dist.tensor({ 1 }):allclose(dist.tensor { math.huge }))
    assert.is_true(t:allclose(dist.tensor { 1.5, 100, math.huge }, { atol = 0.5, rtol = 0 }))
    assert.is_true(t:equal(t:to "f64"))
    assert.is_false(t:equal(t:view { 3, 1 }))
  end)

  it("shares memory with its views, which outlive it", function()
    local t = dist.arange(6)
    local rows = t:view({ -1, 2 }):narrow(2, 2)
    rows:set(1, 1, 20)
    t:narrow(2, 5):add(t:narrow(1, 5)) -- overlapping operands
    assert.same({ 0, 1, 21, 23, 7, 9 }, t:tolist())
    t:free()
    t:free()
    collectgarbage()
    assert.same({ { 21, 23 }, { 7, 9 } }, rows:tolist())
  end)

  it("works with FFI memory", function()
    local t = dist
      .from_pointer(ffi.new("int32_t[3]", 1, 2, 3), 3, { dtype = "i32", device = "cpu" })
      :view { 3, 1 }
    collectgarbage()
    ffi.cast("int32_t *", t:ptr())[1] = 7
    assert.same({ { 1 }, { 7 }, { 3 } }, t:tolist())
  end)

  it("is random by the seed, within [0, 1)", function()
    for _, dtype in ipairs { "f32", "f64", "f16", "bf16" } do
      dist.manual_seed(5)
      local first, second, drawn =
        dist.rand(1e4, { dtype = dtype }), dist.rand(1e4, { dtype = dtype }), math.random()
      dist.manual_seed(5)
      assert.is_true(
        first:equal(dist.rand(1e4, { dtype = dtype }))
          and not first:equal(second)
          and drawn == math.random()
      )
      assert.is_true(first:min() >= 0 and first:max() < 1)
      assert.near(0.5, first:sum() / 1e4, 0.02)
    end
  end)

  it("is collected when dropped, so that a loop runs in bounded memory #unsanitized", function()
    -- Together these tensors would take 16 times the address space that the rank may have.
    local code =
      "for _ = 1, 1000 do dist.all_gather(dist.empty(2 ^ 20)) end for _ = 1, 1e5 do dist.empty(1e4) end print 'ok'"
    assert.equal(
      "ok\nok\n",
      helper.shell('ulimit -v 1000000; $0 -n 2 -e "$CODE"', { env = { CODE = code } }).stdout
    )
  end)

  it("names the limit that it would pass #unsanitized", function()
    helper.expect(
      helper.shell "ulimit -v 500000; $0 -e 'dist.zeros(2 ^ 28)'",
      1,
      "out of memory for a tensor of 1 GiB",
      "ulimit -v"
    )
    helper.expect(helper.shell "ulimit -f 1000; $0 -e 'dist.zeros(2 ^ 20)'", 1, "ulimit -f")
  end)
end)

describe("misuse of a tensor blames the caller's line:", function()
  local t, freed = dist.ones { 2, 3 }, dist.ones(1)
  freed:free()
  -- stylua: ignore
  for text, case in pairs {
    ["zeros: unknown option 'dtpye'; did you mean 'dtype'?"] = { dist.zeros, 1, { dtpye = "f32" } },
    ["unknown dtype 'f33'; did you mean 'f32'?"] = { dist.zeros, 1, { dtype = "f33" } },
    ["unknown device 'gpu'"] = { dist.zeros, 1, { device = "gpu" } },
    ["device npu is not available"] = { t.to, t, "npu" },
    ["options go in one trailing table, not 3"] = { dist.zeros, 2, 3 },
    ["a length in the shape must be a whole number from 0 to 2^53, not -1"] = { dist.zeros, { 2, -1 } },
    ["not 1.5"] = { dist.zeros, 1.5 },
    ["not nil"] = { dist.zeros },
    ["options go after it"] = { dist.zeros, { dtype = "f32" } },
    ["at most 8 dimensions"] = { dist.zeros, { 1, 1, 1, 1, 1, 1, 1, 1, 1 } },
    ["out of memory for a tensor of 16 TiB on cpu: only"] = { dist.zeros, 2 ^ 42 },
    ["too large for any memory"] = { dist.zeros, { 2 ^ 40, 2 ^ 40 } },
    ["the lists are ragged"] = { dist.tensor, { { 1, 2 }, { 3 } } },
    ["must have the entries 1 to"] = { dist.tensor, { 1, [3] = 3 } },
    ["each element must be a number, not '2'"] = { dist.tensor, { 1, "2" } },
    ["full: the value must be a number"] = { dist.full, 2 },
    ["which i32 cannot hold"] = { dist.rand, 2, { dtype = "i32" } },
    ["3 bytes are not a whole number of f32"] = { dist.from_bytes, "abc" },
    ["the pointer is NULL"] = { dist.from_pointer, ffi.cast("void *", 0), 1 },
    ["needs 16 bytes, but the array has 8"] = { dist.from_pointer, ffi.new "float[2]", 4 },
    ["expected an FFI pointer or array, not a tensor"] = { dist.from_pointer, t, 4 },
    ["the index must be a whole number from 1 to 2, not 0"] = { t.get, t, 0, 1 },
    ["shape {2, 3} has no element with 1 index"] = { t.get, t, 1 },
    ["item: the tensor has 6 elements"] = { t.item, t },
    ["the shapes {2, 3} and {3, 2} differ"] = { t.add, t, t:view { 3, 2 } },
    ["the dtypes f32 and f64 differ"] = { t.mul, t, t:to "f64" },
    ["takes a whole number, not 0.5"] = { t.mul, t:to "i32", 0.5 },
    ["the shape {4} does not fit 6 elements"] = { t.view, t, 4 },
    ["the count must be a whole number from 0 to 1, not 2"] = { t.narrow, t, 2, 2 },
    ["min: the tensor is empty"] = { t.min, dist.ones(0) },
    ["use a colon"] = { t.sum },
    ["sum: the tensor has been freed"] = { t.sum, freed },
    ["copy: the other tensor has been freed"] = { t.copy, t, freed },
    ["all_reduce: the data has been freed"] = { dist.all_reduce, freed },
    ["cannot set 'shape' of a tensor"] = { function() t.shape = { 6 } end },
  } do
    it(text, function()
      raises.misuse(text, unpack(case))
    end)
  end
end)

for device, env in pairs {
  cpu = {},
  cuda = require("support.doubles").env(1),
  rocm = require("support.doubles").env_for("rocm", 1),
} do
  it("matmul follows torch's rules on " .. device, function()
    helper.on_ranks(1, function()
      for _, dtype in ipairs { "f32", "f64", "f16", "bf16" } do
        local function count(shape)
          return dist.arange(dist.empty(shape):numel(), { dtype = dtype }):view(shape)
        end
        local function expect(a, b, values)
          local product = count(a):matmul(count(b))
          assert(product:equal(dist.tensor(values, { dtype = dtype })), tostring(product))
          assert(product.dtype == dtype and product.device == dist.device())
        end
        expect({ 2, 3 }, { 3, 2 }, { { 10, 13 }, { 28, 40 } })
        expect({ 2, 3 }, { 3 }, { 5, 14 })
        expect({ 2 }, { 2, 3 }, { 3, 4, 5 })
        expect({ 3 }, { 3 }, 5)
        expect({ 2, 0 }, { 0, 1 }, { { 0 }, { 0 } })
        expect({ 2, 1, 1, 2 }, { 2, 2, 1 }, { { { { 1 } }, { { 3 } } }, { { { 3 } }, { { 13 } } } })
      end
      local _, err = pcall(dist.ones(2).matmul, dist.ones { 2, 3 }, dist.ones { 2, 3 })
      assert(err:find "the shapes {2, 3} and {2, 3} cannot be multiplied", err)
    end, { env = env })
  end)
end

it("matmul names the package that it lacks", function()
  local code = { "-e", "dist.ones(2):matmul(dist.ones(2))" }
  helper.expect(
    helper.run(code, { env = { DISTRUN_BLAS_LIBRARY = "/no/such" } }),
    1,
    "libopenblas0"
  )
end)
