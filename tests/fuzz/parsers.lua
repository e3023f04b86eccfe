-- The fuzz targets for our parsers in Lua, each with the inputs that it starts from.
-- Usage: parsers.lua TARGET [libFuzzer's options] FOLDER
local codec = require "distrun.util.codec"
local dist = require "distrun"

local targets = {}

targets.hosts = {
  "a:4,b[1-3,07]_x[0-1] slots=2 max_slots=3 # c\r\nme@10.0.0.1,[fd00::1]:2",
  check = function(text)
    local list, refusal = require("distrun.util.host_list").parse(text, true)
    assert(list and list[1] or type(refusal) == "string")
    for _, host in ipairs(list or {}) do -- a name goes to ssh as an argument
      assert(host.name:find "^[%w_:][%w_.@:-]*$" and (host.slots or 1) >= 1, host.name)
    end
    local host_list = require "distrun.util.host_list"
    for i = 1, math.min(#(list or {}), 3) do -- an entry that is written again means the same
      local again = assert(host_list.parse(host_list.format_entry(list[i]), true))[1]
      assert(again.name == list[i].name and again.slots == list[i].slots, again.name)
    end
    require("distrun.net.address").split_endpoint(text)
  end,
}

targets.quantities = {
  "1.5GiB",
  "2.5e3 ms",
  "0,2-5",
  "rank=1,call=3,action=delay,seconds=1s",
  check = function(text)
    local bytes, seconds =
      require("distrun.util.size").parse(text), require("distrun.util.duration").parse(text)
    assert(not bytes or bytes >= 0 and bytes % 1 == 0)
    assert(not seconds or seconds >= 0 and require("distrun.util.duration").format(seconds))
    require("distrun.util.ranks").parse(text)
    assert(select(2, require("distrun.process.fault_injection").parse(text)) or text:find "rank")
  end,
}

targets.safetensors = {
  '{"__metadata__":{"a":"b"},"x":{"dtype":"F32","shape":[2,2],"data_offsets":[0,16]}}',
  '{"x":{"dtype":"U8","shape":[],"data_offsets":[0,1]},"y":{"dtype":"I8","shape":[15,1],"data_offsets":[1,16]}}',
  check = function(text)
    local entries, flaw = require("distrun.api.checkpoint.header").decode(text, 16)
    local bytes = 0
    for _, entry in ipairs(entries or {}) do
      assert(entry.first == bytes)
      bytes = bytes + dist.empty(entry.shape, { dtype = entry.dtype, device = "cpu" }):nbytes()
    end
    assert(entries and bytes == 16 or not entries and type(flaw) == "string")
  end,
}

targets.index = {
  '{"metadata": {"total_size": 8}, "weight_map": {"a": "1.safetensors", "b": "2"}}',
  check = function(text)
    local path = arg[#arg] .. ".index.json"
    local output = assert(io.open(path, "wb"))
    output:write(text)
    output:close()
    local shards, flaw = require("distrun.api.checkpoint.index").read(path)
    assert(type(flaw) == (shards and "table" or "string"))
    for shard in pairs(shards or {}) do
      assert(shard:match "^.*/" == path:match "^.*/", shard)
    end
  end,
}

local CAUSE =
  [[{"kind": "exit", "ranks": [1], "hosts": ["a"], "role": "r", "message": "m", "traceback": "t",
  "exception": {"type": "E", "message": "m"}, "out_of_memory": true}]]
local ROW =
  [[{"op": "all_reduce", "dtype": "f32", "redop": "sum", "root": -1, "in_place": false, "rewrite": false,
  "bytes": %d, "count": 2, "time_us": 1.5, "algbw": 2, "busbw": 2, "p50_us": 1, "p99_us": 2, "iters": 9, "wrong": 1,
  "baseline_us": 1, "baseline_busbw": 3, "is_regression": true, "repeats": 8, "used_library": false}]]
local REPORTS = {
  [[{"version": 1, "ok": false, "date": "2026-01-02T03:04:05Z", "message_bytes": 8, "skipped": [],
  "findings": [{"ranks": [0], "host": "a", "test": "link", "message": "m", "device": "d", "measured": 1, "typical": 2}],
  "ranks": [{"rank": 0, "host": "a", "node": 0, "device": "cpu", "gflops": 4, "memory_gbps": 9, "network": "n"},
  {"rank": 1, "host": "b", "node": 1, "device": "cpu"}], "links": [{"ranks": [0, 1], "gbps": 4}],
  "scale": [{"name": "world", "size": 2, "gbps": 4}]}]],
  ([[{"version": 1, "complete": false, "rows": [%s, %s], "system": {"backend": "shm", "device": "cpu",
  "date": "2026-01-02T03:04:05Z", "device_name": "d", "hosts": ["a"], "world_size": 2,
  "ranks": [{"host": "a", "node": 0}]},
  "baseline": {"by": "time", "compared": 2, "path": "p", "regressions": 1,
  "tolerance": 0, "warnings": ["w"]} }]]):format(ROW:format(8), ROW:format(16)),
  ([[{"version": 1, "ok": false, "exit_code": 1, "restarts": 1, "cause": %s,
  "attempts": [{"started": 1, "ended": 2, "hosts": ["a"], "cause": %s}],
  "ranks": [{"rank": 0, "role": "r", "host": "a", "pid": 1, "exit_code": 1, "signal": 9, "killed_after_grace": true,
  "last_call": "c", "location": "l", "traceback": "t"}]}]]):format(CAUSE, CAUSE),
}
-- stylua: ignore
local ODD_VALUES = {
  dist.json.null, true, false, 0, -1, 0.5, 2, 2 ^ 53, 1e308, 1e-308, "", "<script>", {}, { 1 }, { {} }, { a = 1 },
}

local function list_fields(value, fields)
  for key, each in pairs(type(value) == "table" and value ~= dist.json.null and value or {}) do
    table.insert(fields, { value, key })
    list_fields(each, fields)
  end
  return fields
end

-- Damaged text is seldom JSON any more. So the first byte chooses a valid report, and each further
-- pair of bytes gives one of its fields an odd value, or removes it.
targets.pages = {
  "\0",
  "\1",
  "\2",
  check = function(bytes)
    local report = dist.json.decode(REPORTS[(bytes:byte() or 0) % #REPORTS + 1])
    local fields = list_fields(report, {})
    for at = 2, math.min(#bytes - 1, 8), 2 do
      local parent, key = unpack(fields[bytes:byte(at) % #fields + 1])
      parent[key] = ODD_VALUES[bytes:byte(at + 1) % (#ODD_VALUES + 1)]
    end
    local is_json, text = pcall(dist.json.encode, report) -- A list may have got a hole.
    local path = arg[#arg] .. ".json"
    local output = assert(io.open(path, "wb"))
    output:write(is_json and text or bytes)
    output:close()
    local page, err = require("distrun.page").render({ path }, "title")
    assert(page and not page:find "<script" or #bytes > 2 and err:find(path, 1, true), err)
  end,
}

-- The first word is the name by which distrun is called.
targets.command_lines = {
  "mpirun -np 2 -x A=b --map-by ppr:2:socket:PE=2 -H a:2,b a.out x : -n 1 -env A b -mca c d b.out",
  "torchrun --nnodes 1:4 --nproc_per_node gpu --rdzv-endpoint a:1 --tee 0:1,1:3 --rdzv-conf a=1 -m x",
  "distrun -n 4 --bind core --spares a[1-2] --timeout 5m --env A=b bench all_reduce_perf -b 8",
  check = function(text)
    if text:find "[/%z]" or text:find "wd" then -- Those would open any file, or leave the folder.
      return
    end
    local words, count = {}, 0
    for word in text:gmatch "[^ ]+" do
      words[count], count = word, count + 1
    end
    local line, err = require("distrun.cli.parser").parse(words)
    assert(line and line.options or type(err) == "string")
  end,
}

targets.pmi = {
  "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=k\ncmd=put_result\ncmd=barrier_out\ncmd=get_result value=v\n",
  check = function(text)
    local link = { write = function() end }
    function link.read()
      local piece = text:sub(1, 7)
      text = text:sub(8)
      return piece ~= "" and piece or nil, piece == "" and "closed" or nil
    end
    local pmi =
      setmetatable({ link = link, options = {}, unread = "" }, require "distrun.rendezvous.pmi")
    local ok, result = pcall(pmi.share, pmi, "text")
    assert(type(result) == (ok and "string" or "table"), result)
  end,
}

targets.tcpstore = {
  "\0\3\0\0\0\0\0\0\0abc",
  check = function(bytes)
    local value, problem = require("distrun.rendezvous.tcpstore").parse(bytes)
    assert(not value or not problem and bytes:sub(10, 9 + #value) == value)
  end,
}

-- The reader of what no secret vouches for may raise, but must not crash, hang or fill the memory.
targets.objects = {
  codec.encode("fuzz", { 1, 2.5, "x", { a = true }, dist.ones(2, { device = "cpu" }) }),
  check = function(bytes)
    codec.use_safe_decoder()
    local ok, value = pcall(codec.decode, bytes)
    assert(not ok or type(value) ~= "function" and tostring(value))
  end,
}

local target = assert(targets[arg[1]], "there is no such target")
for i, seed in ipairs(target) do
  target.check(seed)
  assert(not require("distrun.util.file").write(("%s/seed-%d"):format(arg[#arg], i), seed))
end
jit.off()
jit.flush()
require "fuzz_driver"(target.check, unpack(arg, 2))
