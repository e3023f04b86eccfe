-- Tests dist.save and dist.load.
local dist = require "distrun"
local doubles = require "support.doubles"
local helper = require "support.helper"
local native = require "distrun.native"
local raises = require "support.raises"
local uv = require "luv"

-- A test whose body gets the path for a checkpoint, and the temporary folder that the path is in.
local function it_in_folder(name, body)
  it(name, function()
    helper.in_folder(function(folder)
      body(folder .. "/a.safetensors", folder)
    end)
  end)
end

local function round_trip(path)
  local saved =
    { scalar = dist.tensor(2.5), empty = dist.empty { 2, 0 }, ['é "x"\n'] = dist.ones(1) }
  for _, dtype in ipairs(native.dtypes) do
    saved[dtype] = dist.arange(15, { dtype = dtype }):view { 3, 5 }
  end
  saved.long = dist.rand(2 ^ 19 + 1)
  saved.view = saved.long:narrow(2, 3)
  dist.save(path, saved, { step = "7", text = "ü" })
  local loaded, metadata = dist.load(path)
  for name, tensor in pairs(saved) do
    assert(tensor:equal(loaded[name]) and tensor.dtype == loaded[name].dtype, name)
    assert(loaded[name].device == dist.device())
  end
  assert(metadata.step == "7" and metadata.text == "ü")
  assert(dist.load(path, { device = "cpu" }).long.device == "cpu")
end

describe("a checkpoint", function()
  it_in_folder("keeps every dtype, scalars, empty tensors and metadata", function(path)
    round_trip(path)
    doubles.on_ranks(1, round_trip, nil, { args = { path } })
    dist.save(path, {})
    assert.same({ {}, {} }, { dist.load(path) })
  end)

  it_in_folder("may be over 2 GiB #unsanitized", function(path)
    local size = 2 ^ 31 + 8
    local json = ('{"t":{"dtype":"I64","shape":[%.0f],"data_offsets":[0,%.0f]}}'):format(
      size / 8,
      size
    )
    local file =
      uv.fs_open(helper.write(path, string.char(#json) .. ("\0"):rep(7) .. json), "r+", 0)
    uv.fs_write(file, "\9\0\0\0\0\0\0\0", #json + size) -- the last element; the data before it is a hole
    uv.fs_close(file)
    local ok, loaded = pcall(dist.load, path)
    if not ok and loaded:find "out of memory" then
      pending "it needs 2 GiB of memory"
    end
    assert.equal(9, loaded.t:get(size / 8))
    loaded.t:free()
  end)

  it_in_folder("stays whole through a kill", function(path, folder)
    dist.save(path, { t = dist.ones(3) })
    local code = [[local uv = require "luv"
      local write, count = uv.fs_write, 0
      function uv.fs_write(...)
        count = count + 1
        if count == 3 then
          uv.kill(uv.os_getpid(), "sigkill")
        end
        return write(...)
      end
      dist.save(arg[1], { t = dist.zeros(2 ^ 20) })]]
    helper.expect(helper.run { "-e", code, path }, 137)
    assert.equal(3, dist.load(path).t:sum())
    assert.equal("a.safetensors\n", dist.run({ "ls", "-A", folder }).stdout)
  end)

  it_in_folder("stays whole on a full disk", function(path, folder)
    helper.need_namespaces()
    local code = [[dist.save(arg[1], { t = dist.ones(3) })
      print(pcall(dist.save, arg[1], { t = dist.zeros(2 ^ 20) }))
      print(dist.load(arg[1]).t:sum())]]
    local command =
      [[unshare -Urm sh -c 'mount -t tmpfs -o size=1M none "$D" && "$0" -e "$C" "$F" && ls -A "$D"' "$0"]]
    local run = helper.shell(command, { env = { D = folder, F = path, C = code } })
    assert.matches(
      "^false.*no space left on device\n3\na.safetensors\n$",
      helper.expect(run, 0).stdout
    )
  end)

  it_in_folder("refuses what it cannot hold, and writes nothing", function(path, folder)
    local t = dist.ones(1)
    raises.misuse("like {weights = t}", dist.save, path, { t })
    raises.misuse("'__metadata__' cannot name", dist.save, path, { __metadata__ = t })
    raises.misuse("'a' is 1, and not a tensor", dist.save, path, { a = 1 })
    raises.misuse("is not UTF-8", dist.save, path, { ["\255"] = t })
    raises.misuse("save its :full()", dist.save, path, { a = dist.distribute(t, dist.mesh(1)) })
    raises.misuse("strings by name", dist.save, path, { a = t }, { step = 1 })
    raises.misuse("no such file or directory", dist.save, folder .. "/no/a", { a = t })
    assert.is_nil(helper.read(path))
    raises.misuse("No such file", dist.load, path)
    raises.misuse("directory", dist.load, folder)
  end)

  it_in_folder("that is cut short anywhere is refused", function(path)
    local whole = helper.read "tests/release/formats/checkpoint-1.safetensors"
    for length = 0, #whole - 1 do
      raises.misuse(
        length == 0 and "empty" or "truncated",
        dist.load,
        helper.write(path, whole:sub(1, length))
      )
    end
    raises.misuse("too long", dist.load, helper.write(path, whole .. "x"))
    raises.misuse("as torch.save writes", dist.load, helper.write(path, "PK\3\4" .. whole))
    raises.misuse("git lfs pull", dist.load, helper.write(path, "version 1\noid sha256:00"))
  end)

  local function entry(dtype, shape, offsets)
    return ('{"dtype":"%s","shape":%s,"data_offsets":%s}'):format(dtype, shape, offsets)
  end

  for json, message in pairs {
    ["[1]"] = "not a JSON object",
    ["{x"] = "not a JSON object: line 1",
    ['{"a":null}'] = "tensor 'a' has no dtype",
    ['{"__metadata__":{"a":1}}'] = "its metadata is not strings",
    ['{"a":' .. entry("C64", "[4]", "[0,4]") .. "}"] = "unsupported dtype 'C64'",
    ['{"a":' .. entry("U8", "[-4]", "[0,4]") .. "}"] = "needs a shape",
    ['{"a":' .. entry("U8", "[1,1,1,1,1,1,1,1,4]", "[0,4]") .. "}"] = "at most 8",
    ['{"a":' .. entry("U8", "[4]", "[4]") .. "}"] = "needs two whole numbers",
    ['{"a":' .. entry("F32", "[4]", "[0,4]") .. "}"] = "16 bytes by its shape, but 4",
    ['{"a":' .. entry("U8", "[4294967296,4294967296]", "[0,0]") .. "}"] = "too large",
    ['{"a":' .. entry("U8", "[1000000000000]", "[0,1000000000000]") .. "}"] = "truncated",
    ['{"a":' .. entry("U8", "[2]", "[2,4]") .. "}"] = "follows a gap",
    ['{"a":' .. entry("U8", "[4]", "[0,4]") .. ',"b":' .. entry("U8", "[1]", "[3,4]") .. "}"] = "overlaps",
  } do
    it_in_folder("is refused with: " .. message, function(path)
      raises.misuse(
        message,
        dist.load,
        helper.write(path, string.char(#json) .. ("\0"):rep(7) .. json .. "data")
      )
    end)
  end
end)

it("load takes some names, also from the shards of an index", function()
  helper.in_folder(function(folder)
    local index = folder .. "/model.safetensors.index.json"
    local function write_index(weight_map)
      helper.write(
        index,
        dist.json.encode { weight_map = weight_map, metadata = { total_size = 12 } }
      )
    end
    dist.save(folder .. "/1", { a = dist.full(2, 1), b = dist.full(2, 2, { dtype = "f8_e4m3" }) })
    dist.save(folder .. "/2", { c = dist.ones(2, { dtype = "bool" }) })
    local some = dist.load(folder .. "/1", { names = { "b" } })
    assert.same({ [2] = { 2, 2 } }, { some.a, some.b:tolist() })
    write_index { a = "1", b = "1", c = "2", d = "missing" }
    local tensors, metadata = dist.load(index, { names = { "a", "c" } })
    assert.same(
      { { 1, 1 }, { true, true }, { total_size = "12" } },
      { tensors.a:tolist(), tensors.c:tolist(), metadata }
    )
    for message, weight_map in pairs {
      ["No such file"] = { d = "missing" },
      ["has no tensor 'c'"] = { c = "1" },
      ["a file beside the index"] = { a = "../1" },
    } do
      write_index(weight_map)
      assert.error_matches(function()
        dist.load(index)
      end, message, 1, true)
    end
  end)
end)
