-- Arithmetic, reductions and parts of tensors. tests/interop/tensors_spec.lua holds them to PyTorch.
local dist = require "distrun"
local reference = require "conformance.reference"

local function matrix(dtype)
  return dist.tensor({ { 3, -1, 2 }, { 0, 5, -4 } }, { dtype = dtype })
end

describe("a tensor", function()
  it("has arithmetic in place", function()
    local t = matrix()
    assert.equal(
      t,
      t:sub(matrix(), { alpha = 3 }):div(2):abs():mul(t):sqrt():add(1, { alpha = -2 })
    )
    assert.same({ { 1, -1, 0 }, { -2, 3, 2 } }, t:tolist())
    assert.same({ 255, 1 }, dist.tensor({ 0, 2 }, { dtype = "u8" }):sub(1):tolist())
  end)

  it("gives numbers for all its elements", function()
    local t = matrix "i16"
    assert.same(
      { 55, math.sqrt(55), 5 / 6, 6, 5 },
      { t:dot(t), t:norm(), t:mean(), t:argmin(), t:argmax() }
    )
    assert.equal(2, dist.tensor({ 1, 0 / 0, 9, 0 / 0 }):argmax())
    assert.equal(2 ^ 62, dist.full(4, 2 ^ 62, { dtype = "i64" }):mean())
  end)

  it("reduces along a dimension", function()
    assert.same({ 3, 4, -2 }, matrix():sum({ dim = 1 }):tolist())
    assert.same({ -1, -4 }, matrix():min({ dim = -1 }):tolist())
    assert.same({ 1.5, 2, -1 }, matrix("i8"):mean({ dim = 1 }):tolist())
    assert.equal(25500, dist.full(100, 255, { dtype = "u8" }):sum({ dim = 1 }):item())
    assert.same({ 0, 0 }, dist.empty({ 2, 0 }):sum({ dim = 2 }):tolist())
  end)

  it("sorts", function()
    local values, indices = matrix():sort()
    assert.same(
      { { { -1, 2, 3 }, { -4, 0, 5 } }, { { 2, 3, 1 }, { 3, 1, 2 } } },
      { values:tolist(), indices:tolist() }
    )
    assert.same(
      { { 3, 5, 2 }, { 0, -1, -4 } },
      matrix():sort({ dim = 1, descending = true }):tolist()
    )
  end)

  it("has views along the first dimension, and copies along the others", function()
    local t = matrix()
    t:select(1, 2):fill(7)
    t:select(2, 1):fill(9)
    assert.same({ { -1, 2 }, { 7, 7 } }, t:narrow(2, 2, 2):tolist())
    t:assign(2, 2, t:narrow(2, 1, 2)):assign(2, 1, dist.tensor({ 8, 9 }, { dtype = "i8" }))
    assert.same({ { 8, 3, -1 }, { 9, 7, 7 } }, t:tolist())
  end)

  it("gives a typed pointer that keeps it alive", function()
    local alive = setmetatable({ matrix "f64" }, { __mode = "v" })
    local pointer = alive[1]:data()
    collectgarbage()
    pointer[4] = pointer[0] + 0.5
    assert.equal(3.5, alive[1]:get(2, 2))
  end)

  it("of bool holds true and false", function()
    local t = dist.tensor({ true, false, 7 }, { dtype = "bool" })
    assert.same({ { true, false, true }, 2, false }, { t:tolist(), t:sum(), t:min() })
    assert.equal("\1\1\1", t:add(dist.full(3, true, { dtype = "bool" })):bytes())
  end)

  for dtype, largest in pairs { f8_e4m3 = 0x7e, f8_e5m2 = 0x7b } do
    it("rounds to " .. dtype .. " as the reference does", function()
      for bits = 0, largest - 1 do
        local low, high = reference.from_half(dtype, bits), reference.from_half(dtype, bits + 1)
        for _, share in ipairs { 0, 0.49, 0.5, 0.51 } do
          local value = dist.tensor(low + (high - low) * share):item() * (-1) ^ bits
          local t, expected = dist.tensor(value, { dtype = dtype }), reference.to_half(dtype, value)
          assert.same(
            { expected, reference.from_half(dtype, expected) },
            { t:bytes():byte(), t:item() }
          )
        end
      end
    end)
  end

  it("ignores no argument", function()
    local t = matrix()
    for name in pairs(require("distrun.native").tensor_methods) do
      assert.is_false((pcall(t[name], t:clone(), t, { oops = true }, "more", "more")), name)
      assert.is_false((pcall(t[name], t:clone(), { oops = true })), name)
    end
    assert.equal("f64", t:clone({ dtype = "f64" }).dtype)
    assert.is_true(t:equal(dist.all_to_all(t)))
  end)

  for code, message in pairs {
    ["t:sum(1)"] = "options go in one trailing table",
    ["t:sum { dim = 0 }"] = "has no dimension 0; they count from 1",
    ["t:to('i32'):div(2)"] = "i32 cannot hold the result",
    ["t:to('i32'):add(1, { alpha = 0.5 })"] = "takes a whole number",
    ["t:assign(2, 1, t:select(1, 1))"] = "the shape {3} is no part of {2, 3} along dimension 2",
    ["t:assign(2, 3, t:narrow(2, 1, 2))"] = "from 1 to 2, not 3",
    ["t:to('f16'):data()"] = "C has no type for f16",
    ["t[1]"] = "a tensor has no [index]",
  } do
    it("refuses " .. code, function()
      assert.error_matches(function()
        assert(load("local t = ... return " .. code))(matrix())
      end, message, 1, true)
    end)
  end
end)
