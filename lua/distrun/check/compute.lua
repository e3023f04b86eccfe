-- The `compute` test of a check: every device must give the same matrix products, about equally fast.
-- The matrices hold only 0 and 1, and one of them is sparse. So each product is exact, even in bf16 and
-- whatever the order of its sums, and any difference is a fault.
local dist = require "distrun"
local ranks = require "distrun.util.ranks"

local LARGEST_SIDE = { cpu = 128, accelerator = 4096 }
local LEAST_PRODUCTS = 5
local BURN_SECONDS = { quick = 0, full = 10 }
local SPARSE_SHARE, DENSE_SHARE = 0.03, 0.5

---A matrix in which about that share of the elements is 1.
---@param side integer
---@param share number
---@param factor integer odd, and different for each matrix
---@param dtype string
---@return distrun.Tensor
local function make_matrix(side, share, factor, dtype)
  local indices = dist.arange(side * side, { dtype = "u32" })
  local uniform =
    indices:clone():add(1):mul(factor):mul(indices:mul(2):add(1)):to("f32"):mul(2 ^ -32)
  return uniform:add(share):to("u8"):to(dtype):view { side, side }
end

---@param side integer
---@param burn_seconds number
---@return table answer
local function measure(side, burn_seconds)
  local dtype = dist.device_type() == "cpu" and "f32" or "bf16" -- Tensor cores do the latter.
  local left = make_matrix(side, SPARSE_SHARE, 2654435761, dtype)
  local right = make_matrix(side, DENSE_SHARE, 2246822519, dtype)
  local ok, first = pcall(left.matmul, left, right)
  if not ok and tostring(first):find "matmul: it needs" then
    return { missing = tostring(first):match "matmul: (.*)" }
  elseif not ok then
    error(first, 0)
  end
  local answer, count, deadline = { seconds = math.huge }, 0, dist.now() + burn_seconds
  while count < LEAST_PRODUCTS or dist.now() < deadline do
    dist.synchronize()
    local started = dist.now()
    local product = left:matmul(right)
    dist.synchronize()
    answer.seconds, count = math.min(answer.seconds, dist.now() - started), count + 1
    answer.is_wrong = answer.is_wrong or not product:equal(first)
    product:free()
  end
  -- The sum of a product follows from the sums of the left matrix's columns and the right one's rows.
  local ones = dist.ones(side)
  local sums = ones:matmul(left:to "f32"):to("f64"):mul(right:to("f32"):matmul(ones):to "f64")
  answer.is_wrong = answer.is_wrong or sums:sum() ~= first:sum()
  local weights = dist.arange(side * side, { dtype = "u32" })
  answer.digest = tostring(first:to("u32"):mul(weights):sum())
  return answer
end

---@param session distrun.CheckSession
return function(session)
  local side = LARGEST_SIDE[dist.device_type() == "cpu" and "cpu" or "accelerator"]
  while side > 8 and 4 * side * side > session.options.memory / 4 do
    side = side / 2
  end
  local digests = {}
  local best, slow, typical = session:time_each_rank("compute", function()
    return measure(side, BURN_SECONDS[session.options.level])
  end, function(rank, answer)
    if answer.missing then
      session:skip("compute", answer.missing)
    elseif answer.is_wrong then
      session:add_finding({ rank }, "compute", "its matrix products are wrong")
      session:exclude(rank)
    else
      digests[rank] = digests[rank] or answer.digest
    end
  end)
  for _, rank in ipairs((ranks.find_minority(digests))) do
    session:add_finding(
      { rank },
      "compute",
      "its matrix products differ from those of other devices"
    )
  end
  local gigaflop = 2 * side ^ 3 / 1e9
  for rank, seconds in pairs(best) do
    session.ranks[rank + 1].gflops = gigaflop / seconds
  end
  for _, rank in ipairs(slow) do
    local text = "it multiplies matrices at %.1f GFLOP/s, against a typical %.1f"
    session:add_finding({ rank }, "compute", text, gigaflop / best[rank], gigaflop / typical)
  end
end
