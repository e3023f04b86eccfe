-- Stops a job as soon as a rank prints a loss that is not a number.
--   distrun --policy stop_on_nan.lua -n 8 train.py
return {
  output = function(job, event)
    if event.line:lower():find "loss[ :=]+%-?nan" then
      job:stop(("rank %d on %s has diverged: %s"):format(event.rank, event.host, event.line))
    end
  end,
}
