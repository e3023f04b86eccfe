-- Joins the pieces of the ranks' output into the lines that a policy's hook gets.
---@class distrun.OutputLines
---@field unfinished table<string, {rank: distrun.RankPlan, stream: string, text: string}>
---@field emit fun(event: table)
local OutputLines = {}
OutputLines.__index = OutputLines

-- A longer line is given in pieces.
local LINE_LIMIT = 65536

---@param emit fun(event: table)
---@return distrun.OutputLines
function OutputLines.new(emit)
  return setmetatable({ unfinished = {}, emit = emit }, OutputLines)
end

---@param source {rank: distrun.RankPlan, stream: string}
---@param line string
function OutputLines:give(source, line)
  local rank = source.rank
  self.emit {
    rank = rank.rank,
    role = rank.role.name,
    host = rank.host,
    stream = source.stream,
    line = line,
  }
end

---Each state of a progress bar counts as a line.
---@param rank distrun.RankPlan
---@param event distrun.Event a rank_output
function OutputLines:add(rank, event)
  local stream = event.is_stderr and "stderr" or "stdout"
  local key = ("%s %d %s"):format(rank.role.name, rank.rank, stream)
  local source = self.unfinished[key] or { rank = rank, stream = stream, text = "" }
  local text, start = source.text .. event.bytes, 1
  for stop in text:gmatch "()[\r\n]" do
    if stop > start then
      self:give(source, text:sub(start, stop - 1))
    end
    start = stop + 1
  end
  source.text = text:sub(start)
  if #source.text >= LINE_LIMIT then
    self:give(source, source.text)
    source.text = ""
  end
  self.unfinished[key] = source.text ~= "" and source or nil
end

---Gives the last lines of an attempt, which have no line break.
function OutputLines:finish()
  for _, source in pairs(self.unfinished) do
    self:give(source, source.text)
  end
  self.unfinished = {}
end

return OutputLines
