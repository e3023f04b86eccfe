-- A client of PMI-1, which MPICH's launcher, Flux and srun --mpi=pmi2 speak over an inherited socket.
local deadlines = require "distrun.net.deadline"
local failure = require "distrun.util.failure"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"

local validate = lazy "distrun.util.validate"

---@class distrun.Pmi
---@field link distrun.Link
---@field options distrun.JobOptions
---@field unread string
local Pmi = {}
Pmi.__index = Pmi

local LINE_LIMIT, KEY = 65536, "distrun-endpoint"

---@param line string
---@return table<string, string>
function Pmi.parse(line)
  local fields = {}
  for word in line:gmatch "%S+" do
    local key, value = word:match "^([^=]+)=(.*)$"
    fields[key or ""] = value
  end
  return fields
end

---@param request string
---@param expected string the reply's command
---@return table<string, string>
function Pmi:call(request, expected)
  local command = request:match "^%S+"
  local check_deadline = deadlines.for_setup(self.options, function()
    return command == "barrier_in" and "the launcher's other ranks to start"
      or "the launcher's answer over PMI_FD"
  end)
  self.link:write("cmd=" .. request .. "\n")
  while not self.unread:find "\n" do
    local bytes, reason = self.link:read(check_deadline())
    self.unread = self.unread .. (bytes or "")
    if reason == "closed" or #self.unread > LINE_LIMIT then
      failure.raise("error", "the launcher gave no answer to %s over PMI_FD", command)
    end
  end
  local line
  line, self.unread = self.unread:match "^(.-)\n(.*)$"
  local reply = Pmi.parse(line)
  if reply.cmd ~= expected or (reply.rc or "0") ~= "0" then
    failure.raise("error", "the launcher answered %s with %s", command, validate.describe(line))
  end
  return reply
end

---@param options distrun.JobOptions
---@param descriptor integer
---@return distrun.Pmi
function Pmi.open(options, descriptor)
  return setmetatable(
    { link = native.open_link(descriptor, true), options = options, unread = "" },
    Pmi
  )
end

---@param text? string rank 0's, without spaces
---@return string text of rank 0
function Pmi:share(text)
  self:call("init pmi_version=1 pmi_subversion=1", "response_to_init")
  local space = self:call("get_my_kvsname", "my_kvsname").kvsname or ""
  if text then
    self:call(("put kvsname=%s key=%s value=%s"):format(space, KEY, text), "put_result")
  end
  self:call("barrier_in", "barrier_out")
  return self:call(("get kvsname=%s key=%s"):format(space, KEY), "get_result").value or ""
end

---Without this the launcher takes our end for a crash.
function Pmi:finalize()
  pcall(self.call, self, "finalize", "finalize_ack")
end

return Pmi
