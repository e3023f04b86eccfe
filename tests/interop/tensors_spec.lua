-- The methods of tensors, against PyTorch.
local dist = require "distrun"
local hosts = require "support.hosts"

local function unpack_tensor(packed)
  local bytes = packed.hex:gsub("..", function(digits)
    return string.char(tonumber(digits, 16))
  end)
  return dist.from_bytes(bytes, { dtype = packed.dtype }):view(packed.shape)
end

it("tensor methods give PyTorch's results in fresh random cases", function()
  local seed = tostring(os.time())
  local cases =
    dist.json.decode(dist.run({ hosts.python, "tests/interop/tensor_cases.py", seed }).stdout)
  assert.is_true(#cases > 600)
  for _, case in ipairs(cases) do
    local got = assert(load("local a, b = ... return " .. case.code))(
      unpack_tensor(case.a),
      unpack_tensor(case.b)
    )
    local name = ("%s in %s, with seed %s"):format(case.code, case.a.dtype, seed)
    if type(case.result) == "number" then
      assert.near(case.result, got, 1e-12 * math.abs(case.result), name)
    elseif type(got) == "string" then
      assert.is_true(got == unpack_tensor(case.result):bytes(), name)
    else
      local expected = unpack_tensor(case.result)
      -- PyTorch's square roots and means may differ from the nearest value in their last bit.
      local step = { f64 = 2 ^ -52, f32 = 2 ^ -23, f16 = 2 ^ -10, bf16 = 2 ^ -7 }
      local rtol = (case.code:find "sqrt" or case.code:find "mean") and step[got.dtype] or 0
      assert.is_true(
        got.dtype == expected.dtype and got:allclose(expected, { rtol = rtol, atol = 0 }),
        name
      )
    end
  end
end)
