-- How the processes of another launcher find rank 0. Rank 0 listens either at an endpoint that all of
-- them can work out, or at a new one that it publishes in a key-value store which they can read.
local endpoints = require "distrun.net.endpoint"
local environment = require "distrun.util.environment"
local failure = require "distrun.util.failure"
local lazy = require "distrun.util.lazy"
local native = require "distrun.native"
local net_address = require "distrun.net.address"

local Pmi = lazy "distrun.rendezvous.pmi"
local detect = lazy "distrun.rendezvous.detect_launcher"
local file = lazy "distrun.util.file"
local slurm = lazy "distrun.rendezvous.slurm_variables"
local tcpstore = lazy "distrun.rendezvous.tcpstore"

local bootstrap = {}

---@class distrun.Bootstrap
---@field listen fun(): distrun.Link, distrun.Endpoint for rank 0
---@field find fun(): distrun.Endpoint?, string? for the others; it may say why there is none yet
---@field clean_up? fun() for rank 0, once nobody needs the endpoint any more
---@field finalize? fun() at the end of the process
---@field is_gang_launched? boolean the launcher starts all ranks, and ends them all if one fails

---One key of a key-value store. It publishes the text, if it gets one, and gives what is published.
---@alias distrun.Kvs fun(text: string?): string?, string?

local STORE_KEY = "/distrun/endpoint"
-- For this many seconds, an earlier attempt that is still ending may hold our local socket's name.
local BIND_TIMEOUT = 2

---@generic T
---@param value? T
---@param err? any
---@return T
local function must(value, err)
  if not value then
    failure.raise("error", "%s", err)
  end
  return value
end

---@param endpoint distrun.Endpoint
---@return distrun.Link
local function listen_at(endpoint)
  if not endpoint.local_name then
    return must(endpoints.listen(endpoint))
  end
  local deadline = native.now() + BIND_TIMEOUT
  local socket, err = endpoints.listen(endpoint)
  while not socket and native.now() < deadline do
    native.sleep(0.01)
    socket, err = endpoints.listen(endpoint)
  end
  return must(socket, err and "another job of this launch has a rank 0 already: " .. err)
end

---@param endpoint distrun.Endpoint
---@return distrun.Bootstrap
local function at_endpoint(endpoint)
  return {
    listen = function()
      return listen_at(endpoint), endpoint
    end,
    find = function()
      return endpoint
    end,
  }
end

---@param kvs distrun.Kvs
---@param settings {iface: string?, is_one_node: boolean?, is_public: boolean?}
---@return distrun.Bootstrap
local function via_kvs(kvs, settings)
  local function exchange(text)
    local found, err = kvs(text)
    local endpoint = endpoints.parse(found)
    if endpoint and settings.is_public then -- Strangers can read the secret, so it is only an id.
      local public = endpoints.public("", 0, endpoint.secret)
      endpoint.secret, endpoint.is_unauthenticated = public.secret, public.is_unauthenticated
    end
    return endpoint, err or "what is posted is not distrun's"
  end
  local function listen()
    local socket, endpoint
    if settings.is_one_node then
      endpoint = endpoints.on_this_host(native.random_id())
      socket = listen_at(endpoint)
    else
      socket, endpoint = endpoints.listen_privately(settings.iface)
    end
    return must(socket, endpoint),
      must(exchange(endpoints.format(endpoint --[[@as distrun.Endpoint]])))
  end
  return { listen = listen, find = exchange }
end

---A launcher's store is read once, by all ranks together, so the answer is kept.
---@param kvs distrun.Kvs
---@return distrun.Kvs
local function read_once(kvs)
  local found
  return function(text)
    found = found or must(kvs(text))
    return found
  end
end

---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@return distrun.Bootstrap
local function via_variables(launcher, options)
  local host, port = os.getenv "MASTER_ADDR", environment.number "MASTER_PORT"
  must(
    host and port and port >= 1 and port <= 65535,
    "env:// needs MASTER_ADDR, and MASTER_PORT as a number from 1 to 65535"
  )
  ---@cast host string
  ---@cast port integer
  if launcher.name ~= "torchrun" or os.getenv "TORCHELASTIC_USE_AGENT_STORE" ~= "True" then
    return at_endpoint(endpoints.public(host, port, "env"))
  end
  -- torchrun's own store is already listening at that port.
  return via_kvs(function(text)
    return tcpstore.exchange(host, port, STORE_KEY, text)
  end, { iface = options.iface, is_public = true })
end

---@param options distrun.JobOptions
---@param is_one_node boolean
---@return distrun.Bootstrap
local function via_pmi(options, is_one_node)
  local pmi = Pmi.open(options, environment.number "PMI_FD" --[[@as integer]])
  local kvs = read_once(function(text)
    return pmi:share(text)
  end)
  local chosen = via_kvs(kvs, { iface = options.iface, is_one_node = is_one_node })
  function chosen.finalize()
    pmi:finalize()
  end
  return chosen
end

---@type distrun.Kvs
local function share_by_pmix(text)
  local found, err = native.share_by_pmix(text)
  return found, err and err .. "; without PMIx, --rdzv-endpoint must name rank 0's host"
end

---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@return distrun.Bootstrap
local function choose(launcher, options)
  local is_one_node = launcher.world_size == (launcher.local_world_size or 1)
  if options.rdzv_endpoint or options.master_addr and options.master_port then
    local host, port = net_address.split_endpoint(options.rdzv_endpoint or "")
    port = port or options.master_port or endpoints.RENDEZVOUS_PORT
    return at_endpoint(
      endpoints.public(assert(host or options.master_addr), port, options.rdzv_id or "env")
    )
  elseif launcher.name == "pmi" then
    return via_pmi(options, is_one_node)
  elseif is_one_node and launcher.world_size == 1 then
    return at_endpoint(endpoints.on_this_host(native.random_id()))
  elseif is_one_node and launcher.name ~= "env" then
    return at_endpoint(
      endpoints.on_this_host(detect.launch_id(true) .. (os.getenv "SLURM_JOB_ID" or ""))
    )
  elseif launcher.name == "openmpi" then
    return via_kvs(read_once(share_by_pmix), { iface = options.iface })
  elseif launcher.name == "slurm" then
    return at_endpoint(endpoints.public(slurm.step_endpoint()))
  end
  return via_variables(launcher, options)
end

---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@return distrun.Bootstrap
function bootstrap.of_launcher(launcher, options)
  local chosen = choose(launcher, options)
  chosen.is_gang_launched = launcher.name == "pmi"
    or launcher.name == "openmpi" and os.getenv "PMIX_NAMESPACE" ~= nil
    or os.getenv "TORCHELASTIC_USE_AGENT_STORE" == "True"
  return chosen
end

---@param path string
---@param options distrun.JobOptions
---@return distrun.Bootstrap
local function via_file(path, options)
  local function kvs(text)
    if text then
      local old = file.read_text(path)
      if old and old ~= "" and not endpoints.parse(old) then
        return nil, ("%s holds something else, and is left as it is"):format(path)
      end
      local err = file.write(path, text .. "\n", true)
      if err then
        return nil, err
      end
    end
    return file.read_text(path)
  end
  local chosen = via_kvs(kvs, { iface = options.iface })
  function chosen.clean_up()
    os.remove(path)
  end
  return chosen
end

---@param method string the init_method of dist.init
---@param launcher distrun.Launcher
---@param options distrun.JobOptions
---@return distrun.Bootstrap
function bootstrap.of_method(method, launcher, options)
  local scheme, rest = method:match "^(%a+)://(.*)$"
  if scheme == "env" then
    return via_variables(launcher, options)
  elseif scheme == "file" then
    return via_file(rest, options)
  end
  local host, port = net_address.split_endpoint(rest)
  must(host and port and port > 0, ("%s has no usable host and port"):format(method))
  return at_endpoint(endpoints.public(host --[[@as string]], port --[[@as integer]], "env"))
end

return bootstrap
