-- Checks of distributed tensors, to run on ranks.
local dist = require "distrun"

local layouts = {}

local function split(text, pattern, convert)
  local list = {}
  for item in text:gmatch(pattern) do
    list[#list + 1] = (convert or tostring)(item)
  end
  return list
end

local function read_placement(text)
  return text == "R" and dist.Replicate() or dist.Shard { dim = tonumber(text:sub(2)) }
end

local function count_up(shape, options)
  return dist.arange(dist.empty(shape):numel(), options):view(shape)
end

-- Holds the rows of a table like layouts.tsv that are for this many ranks, and gives their number.
-- A seventh column may have each rank's offset.
function layouts.check_table(text)
  local checked, own = 0, dist.rank() + 1
  for line in text:gmatch "%f[^\n%z]%d[^\n]*" do
    local cells = split(line, "[^\t]+")
    local sizes, shape = split(cells[1], "%d+", tonumber), split(cells[2], "%d+", tonumber)
    if #split(cells[4], "%S+") == dist.world_size() then
      local whole = count_up(shape)
      local given = dist.rank() == 0 and whole or whole:clone():fill(-1)
      local spread =
        dist.distribute(given, dist.mesh(sizes), split(cells[3], "[^,]+", read_placement))
      local part = spread:to_local()
      local found = {
        table.concat(part.shape, "x"),
        part:numel() > 0 and tostring(part:view(-1):get(1)) or "-",
        tostring(part:sum()),
        cells[7] and table.concat(spread:offset(), "x"),
      }
      for i, value in ipairs(found) do
        assert(split(cells[3 + i], "%S+")[own] == value, line .. ": got " .. value)
      end
      assert(spread:full():equal(whole), line)
      checked = checked + 1
    end
  end
  return checked
end

-- Element by element, from the offset alone.
local function check_part(spread, whole)
  local function compare(part, all, d)
    if type(part) ~= "table" then
      return assert(part == all, tostring(spread))
    end
    for i, inner in ipairs(part) do
      compare(inner, all[spread:offset()[d] + i], d + 1)
    end
  end
  compare(spread:to_local():tolist(), whole:tolist(), 1)
end

local function random_mesh()
  local sizes, left = {}, dist.world_size()
  for i = 1, math.random(0, 2) do
    repeat
      sizes[i] = math.random(left)
    until left % sizes[i] == 0
    left = left / sizes[i]
  end
  sizes[#sizes + 1] = -1
  return dist.mesh(sizes)
end

local function random_placements(mesh, dimensions, keeps)
  local list = {}
  for i in ipairs(mesh.shape) do
    local dim = math.random(0, dimensions)
    list[i] = keeps(i) or dim == 0 and dist.Replicate() or dist.Shard { dim = dim }
  end
  return list
end

-- Each Partial dimension gets parts that differ between its ranks, and the whole that they make.
local function make_partial(spread, whole, op)
  local part = spread:to_local()
  local placements = random_placements(spread.mesh, 0, function(i)
    local is_free = not spread.placements[i].dim and math.random(2) == 1
    return is_free and dist.Partial(op) or spread.placements[i]
  end)
  for i, each in ipairs(placements) do
    local size, own = spread.mesh:size(i), spread.mesh:coordinate(i)
    if each.op == "sum" then
      part:mul(own + 1)
      whole:mul(size * (size + 1) / 2)
    elseif each.op then
      part:add(own)
      whole:add(op == "max" and size - 1 or 0)
    end
  end
  return dist.from_local(part, spread.mesh, placements)
end

-- Any chain of redistributions keeps the elements, and leaves its source alone.
function layouts.check_chains(seed, chains)
  math.randomseed(seed)
  for _ = 1, chains do
    local mesh, shape = random_mesh(), {}
    for d = 1, math.random(0, 4) do
      shape[d] = math.random(math.random(20) == 1 and 0 or 1, 7)
    end
    local op = ({ "sum", "min", "max" })[math.random(3)]
    local dtypes = op == "sum" and { "f32", "i64", "u8" } or { "f64", "i32" }
    local whole = count_up(shape, { dtype = dtypes[math.random(#dtypes)] })
    local spread = dist.distribute(whole, mesh, random_placements(mesh, #shape, function() end))
    check_part(spread, whole)
    spread = make_partial(spread, whole, op)
    for _ = 1, 4 do
      local before, is_partial = spread:to_local():clone(), false
      local moved = spread:redistribute(random_placements(mesh, #shape, function(i)
        local stays = spread.placements[i].op and math.random(3) == 1
        is_partial = is_partial or stays
        return stays and spread.placements[i]
      end))
      assert(moved:full():equal(whole), tostring(spread) .. " to " .. tostring(moved))
      if not is_partial then
        check_part(moved, whole)
      end
      assert(spread:to_local():equal(before))
      spread:to_local():fill(99) -- which the new one must not share
      spread = moved
    end
  end
end

return layouts
