-- Where the processes of another launcher meet. Rank 0 listens: at a place that all know, or at one
-- that it posts where the others can read it.
local deadlines = require "distrun.net.deadline"
local environment = require "distrun.util.environment"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local net_address = require "distrun.net.address"
local secure_link = require "distrun.net.secure_link"

local detect = lazy "distrun.rendezvous.detect"
local file = lazy "distrun.util.file"
local pmi_module = lazy "distrun.rendezvous.pmi"
local slurm = lazy "distrun.rendezvous.slurm"
local tcpstore = lazy "distrun.rendezvous.tcpstore"

local number = environment.number

local venue = {}

---@class distrun.Venue
---@field listen fun(): distrun.Link, distrun.Invitation for rank 0
---@field find fun(): distrun.Invitation?, string? for the others
---@field on_formed? fun() for rank 0
---@field finish? fun() at the end of the process
---@field is_sure? boolean its launcher starts all ranks, and ends them if one fails

local STORE_KEY, BIND_SECONDS = "/distrun/invitation", 2

---@generic T
---@param value? T
---@param refusal? any
---@return T
local function must(value, refusal)
  return value or deadlines.fail("error", "%s", refusal)
end

---@param id string
---@return distrun.Invitation
local function local_invitation(id)
  return {
    local_name = ("distrun-meeting-%d-%s"):format(
      select(2, native.process_ids()),
      native.digest(id)
    ),
    secret = "",
  }
end

---@param invitation distrun.Invitation
---@return distrun.Venue
local function known(invitation)
  local function listen()
    local deadline = native.now() + (invitation.local_name and BIND_SECONDS or 0)
    while true do
      local listener, refusal
      if invitation.local_name then
        listener, refusal = native.listen_locally(invitation.local_name)
        refusal = refusal and "another job of this launch has a rank 0 already: " .. refusal
      else
        listener, refusal = net_address.listen_as(invitation.addresses[1], invitation.port)
      end
      if listener or native.now() >= deadline then
        return must(listener, refusal), invitation
      end
      native.sleep(0.01) -- the attempt before this one is still ending
    end
  end
  return {
    listen = listen,
    find = function()
      return invitation
    end,
  }
end

---@param text? string
---@return distrun.Invitation?
local function read_posting(text)
  local secret, port, addresses = (text or ""):match "^(%x*),(%d+),(%S+)"
  local invitation = { secret = secret, port = tonumber(port), addresses = {} }
  for address in (addresses or ""):gmatch "[^,]+" do
    table.insert(invitation.addresses, address)
  end
  invitation.local_name = port == "0" and addresses or nil
  return secret and invitation
end

---@param board fun(text: string?): string?, string? posts the text, if any, and gives what is posted
---@param options distrun.JobOptions
---@param is_one_node? boolean
---@param is_public? boolean
---@return distrun.Venue
local function posted(board, options, is_one_node, is_public)
  local function read(text)
    local found, problem = board(text)
    local invitation = read_posting(found)
    if invitation and is_public then
      local public = secure_link.public_invitation("", 0, invitation.secret)
      invitation.secret, invitation.is_exposed = public.secret, public.is_exposed
    end
    return invitation, problem or "what is posted is not distrun's"
  end
  local function listen()
    local listener, own
    if is_one_node then
      listener, own = known(local_invitation(native.random_id())).listen()
    else
      listener, own = net_address.invite(options.iface)
      must(listener, own)
    end
    ---@cast own distrun.Invitation
    local text = ("%s,%d,%s"):format(
      own.secret,
      own.port or 0,
      own.local_name or table.concat(own.addresses, ",")
    )
    return listener, must(read(text))
  end
  return { listen = listen, find = read }
end

---A launcher's board is read once, by all ranks together.
---@param share fun(text: string?): string?, string?
---@return fun(text: string?): string
local function once(share)
  local found
  return function(text)
    found = found or must(share(text))
    return found
  end
end

---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@return distrun.Venue
local function of_variables(launcher, options)
  local host, port = os.getenv "MASTER_ADDR", number "MASTER_PORT"
  if not host or not port or port < 1 or port > 65535 then
    must(nil, "env:// needs MASTER_ADDR, and MASTER_PORT as a number from 1 to 65535")
  end
  ---@cast host string
  ---@cast port integer
  if launcher.name ~= "torchrun" or os.getenv "TORCHELASTIC_USE_AGENT_STORE" ~= "True" then
    return known(secure_link.public_invitation(host, port, "env"))
  end
  return posted(function(text)
    return tcpstore.exchange(host, port, STORE_KEY, text)
  end, options, false, true)
end

---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@return distrun.Venue
function venue.of_launcher(launcher, options)
  local name = launcher.name
  local chosen
  local is_one_node = launcher.world_size == (launcher.local_world_size or 1)
  if options.rdzv_endpoint or options.master_addr and options.master_port then
    local host, port = net_address.split_endpoint(options.rdzv_endpoint or "")
    chosen = known(
      secure_link.public_invitation(
        assert(host or options.master_addr),
        port or options.master_port or 29400,
        options.rdzv_id or "env"
      )
    )
  elseif name == "pmi" then
    local pmi = pmi_module.open(options, number "PMI_FD" --[[@as integer]])
    chosen = posted(
      once(function(text)
        return pmi:share(text)
      end),
      options,
      is_one_node
    )
    function chosen.finish()
      pmi:finish()
    end
  elseif is_one_node and (name ~= "env" or launcher.world_size == 1) then
    local id = detect.mark() .. (os.getenv "SLURM_JOB_ID" or "")
    chosen = known(local_invitation(launcher.world_size == 1 and native.random_id() or id))
  elseif name == "openmpi" then
    chosen = posted(
      once(function(text)
        local found, problem = native.share_by_pmix(text)
        return found,
          problem and problem .. "; without PMIx, --rdzv-endpoint must name rank 0's host"
      end),
      options
    )
  elseif name == "slurm" then
    chosen = known(secure_link.public_invitation(slurm.venue()))
  else
    chosen = of_variables(launcher, options)
  end
  chosen.is_sure = name == "pmi"
    or name == "openmpi" and os.getenv "PMIX_NAMESPACE" ~= nil
    or os.getenv "TORCHELASTIC_USE_AGENT_STORE" == "True"
  return chosen
end

---@param method string the init_method of dist.init
---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@return distrun.Venue
function venue.of_method(method, launcher, options)
  local scheme, rest = method:match "^(%a+)://(.*)$"
  if scheme == "env" then
    return of_variables(launcher, options)
  elseif scheme == "tcp" then
    local host, port = net_address.split_endpoint(rest)
    must(host and port and port > 0 or nil, ("%s has no usable host and port"):format(method))
    return known(
      secure_link.public_invitation(host --[[@as string]], port --[[@as integer]], "env")
    )
  end
  local chosen = posted(function(text)
    local old = text and file.read_text(rest)
    if old and old ~= "" and not read_posting(old) then
      return nil, ("%s holds something else, and is left as it is"):format(rest)
    end
    local problem = text and file.write(rest, text .. "\n", true)
    if problem then
      return nil, problem
    end
    return file.read_text(rest)
  end, options)
  function chosen.on_formed()
    os.remove(rest)
  end
  return chosen
end

return venue
