-- Training that survives a kill: rank 0 saves now and then, and a restart goes on from there.
--   distrun -n 4 --max-restarts 1 --inject rank=2,call=25,action=kill examples/resume.lua state.safetensors
local dist = require "distrun"

local path, STEPS = assert(arg[1], "name the checkpoint file"), 40

local weights, done = dist.zeros(1000), 0
if dist.restart_count() > 0 and io.open(path) then
  local tensors, metadata = dist.load(path)
  weights, done = tensors.weights, tonumber(metadata.step)
  dist.only_on_rank(print)("resuming after step " .. done)
end

for step = done + 1, STEPS do
  dist.manual_seed(step * dist.world_size() + dist.rank()) -- so that a repeated step has the same batch
  local gradient = dist.rand(1000):mul(-1):add(weights)
  weights:add(dist.all_reduce(gradient, { op = "avg" }):mul(-0.1))
  if step % 10 == 0 then
    dist.run_on_rank0(dist.save, path, { weights = weights }, { step = tostring(step) })
  end
end
dist.only_on_rank(print)(("the weights sum to %.17g"):format(weights:sum()))
