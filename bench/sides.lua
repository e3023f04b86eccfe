-- How scripts/compare starts each side. The peers stay on shared memory or loopback, and do not
-- spend their start-up looking for networks.
local dist = require "distrun"

local here = arg[0]:match "^(.*)/"

local function words(text)
  local list = {}
  for word in text:gmatch "%S+" do
    list[#list + 1] = word
  end
  return list
end

-- An MPI program's side, when our link called mpirun starts it.
local function under_distrun(build, program, options, env)
  return {
    env = env,
    command = function(ranks, bind)
      return { build .. "/compat/mpirun", "--bind-to", bind },
        words(options),
        { "-n", ranks, program }
    end,
  }
end

local function open_mpi(name, launcher, program, options, env)
  return {
    name = name,
    env = env,
    version = { launcher, "-V" },
    under_distrun = name ~= "UCC" and under_distrun(program:match "^(.*)/", program, options, env),
    command = function(ranks, bind)
      local common = words("--allow-run-as-root --oversubscribe --bind-to " .. bind)
      return { launcher }, common, words(options), { "-n", ranks, program }
    end,
  }
end

-- `build` has our binary and the MPI programs, and `tools` the conda environments.
return function(build, tools)
  local mpirun5, python = tools .. "/openmpi/bin/mpirun", tools .. "/torch/bin/python"
  local mpich_env = { UCX_TLS = "sm,self", FI_PROVIDER = "shm" }
  local ucc =
    "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"
  return {
    ours = {
      name = "distrun",
      command = function(ranks, bind)
        return {
          build .. "/distrun",
          "--device=cpu",
          "-n",
          ranks,
          "--bind",
          bind,
          here .. "/collectives.lua",
        }
      end,
    },
    torchrun = {
      env = { GLOO_SOCKET_IFNAME = "lo" },
      command = function(ranks)
        local address = ("--master-addr 127.0.0.1 --master-port %d"):format(dist.free_port())
        return { python, "-m", "torch.distributed.run", "--nproc-per-node", ranks },
          words(address),
          { here .. "/torch_collectives.py" }
      end,
    },
    peers = {
      open_mpi(
        "Open MPI 4",
        "mpirun.openmpi",
        build .. "/mpi_collectives",
        "--mca pml ob1 --mca btl self,vader"
      ),
      open_mpi(
        "Open MPI 5",
        mpirun5,
        build .. "/openmpi_collectives",
        "--mca pml ob1 --mca btl self,sm"
      ),
      open_mpi("UCC", mpirun5, build .. "/openmpi_collectives", ucc, { UCX_TLS = "sm,self" }),
      {
        name = "MPICH",
        env = mpich_env,
        under_distrun = under_distrun(build, build .. "/mpich_collectives", "", mpich_env),
        version = { tools .. "/mpich/bin/mpichversion" },
        command = function(ranks, bind)
          return {
            tools .. "/mpich/bin/mpiexec",
            "-launcher",
            "fork",
            "-localhost",
            "127.0.0.1",
            "-bind-to",
            bind,
            "-n",
            ranks,
            build .. "/mpich_collectives",
          }
        end,
      },
      {
        name = "Gloo",
        env = { GLOO_SOCKET_IFNAME = "lo", PYTHON_EXEC = python },
        version = { python, "-c", "import torch; print(torch.__version__)" },
        command = function(ranks, bind) -- torchrun cannot bind
          return {
            build .. "/distrun",
            "--device=cpu",
            "-n",
            ranks,
            "--bind",
            bind,
            here .. "/torch_collectives.py",
          }
        end,
      },
    },
  }
end
