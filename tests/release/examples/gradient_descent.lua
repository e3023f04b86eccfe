-- Data-parallel least squares: each rank has its own samples, and the gradients are averaged.
-- distrun -n 4 examples/gradient_descent.lua
local dist = require "distrun"

local TRUTH, SAMPLES, RATE = { 2, -3, 0.5 }, 256, 1
local report = dist.only_on_rank(print)

local features, targets = {}, dist.zeros(SAMPLES)
for i, weight in ipairs(TRUTH) do
  features[i] = dist.rand(SAMPLES):mul(2):add(-1)
  targets:add(features[i]:clone():mul(weight))
end

local weights, gradient = dist.zeros(#TRUTH), dist.empty(#TRUTH)
for step = 1, 40 do
  local errors = targets:clone():mul(-1)
  for i, feature in ipairs(features) do
    errors:add(feature:clone():mul(weights:get(i)))
  end
  for i, feature in ipairs(features) do
    gradient:set(i, feature:clone():mul(errors):sum() / SAMPLES)
  end
  weights:add(dist.all_reduce(gradient, { op = "avg" }):mul(-RATE))

  if step % 10 == 0 then
    local loss = dist.all_reduce(errors:mul(errors):sum() / SAMPLES, { op = "avg" })
    report(("step %d: loss %.2e"):format(step, loss))
  end
end
report(("weights %.3f %.3f %.3f"):format(unpack(weights:tolist())))
