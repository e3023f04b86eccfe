-- Draws the links of a check as SVG. Each pair of ranks has a cell, coloured by the pair's bandwidth.
local svg = require "distrun.util.svg"

local heat_map = {}

local SIDE, LEFT, TOP = 560, 150, 84 -- the largest size and the position of the map, in pixels
local LEGEND_STEPS = 40
-- With more ranks than this, a cell stands for several, and shows the slowest of their links.
local MOST_CELLS = 128
-- The colours from slow to fast, as red, green and blue. Each is darker than the one before.
local RAMP = { { 255, 236, 179 }, { 127, 205, 187 }, { 44, 127, 184 }, { 21, 52, 120 } }

---@param share number a bandwidth as a share of the highest one, from 0 to 1
---@return string
local function colour(share)
  local position = math.min(share, 0.999) * (#RAMP - 1)
  local from, to = RAMP[math.floor(position) + 1], RAMP[math.floor(position) + 2]
  local parts = {}
  for i = 1, 3 do
    parts[i] = from[i] + (to[i] - from[i]) * (position % 1)
  end
  return ("#%02x%02x%02x"):format(unpack(parts))
end

---@param gbps number
---@return string
local function format_bandwidth(gbps)
  if gbps < 0.01 then
    return ("%.3f"):format(gbps)
  elseif gbps < 10 then
    return ("%.2f"):format(gbps)
  end
  return ("%.0f"):format(gbps)
end

---Labels the rows and columns. Where the cells are small, only some ranks get a label, and those with
---a finding come first.
---@param drawing distrun.Drawing
---@param report distrun.CheckReport
---@param cell number the side of a cell
local function label_ranks(drawing, report, cell)
  local every = math.ceil(16 / cell)
  local has_finding = {}
  for _, finding in ipairs(report.findings) do
    for _, rank in ipairs(finding.ranks) do
      has_finding[rank] = true
    end
  end
  local last_label = -math.huge
  for i, each in ipairs(report.ranks) do
    local middle = (i - 0.5) * cell
    local fill = has_finding[each.rank] and svg.ALERT or svg.MUTED
    local is_wanted = has_finding[each.rank] or each.rank % every == 0
    for later = each.rank + 1, has_finding[each.rank] and 0 or each.rank + every - 1 do
      is_wanted = is_wanted and not has_finding[later]
    end
    if is_wanted and middle - last_label >= 12 then
      local label = ("%s: %d"):format((each.host or ""):sub(1, 16), each.rank)
      drawing:text(LEFT - 8, TOP + middle + 4, label, { text_anchor = "end", fill = fill })
      last_label = middle
    end
    if each.rank % (2 * every) == 0 or cell >= 32 then
      drawing:text(
        LEFT + middle,
        TOP - 8,
        tostring(each.rank),
        { text_anchor = "middle", fill = fill }
      )
    end
  end
end

---Draws the two cells of a link, which mirror each other across the diagonal.
---@param drawing distrun.Drawing
---@param link {ranks: integer[], gbps: number}
---@param cell number the side of a cell
---@param most number the highest bandwidth of any link
local function draw_link(drawing, link, cell, most)
  local a, b = link.ranks[1], link.ranks[2]
  for _, at in ipairs { { column = a, row = b }, { column = b, row = a } } do
    local x, y = LEFT + at.column * cell, TOP + at.row * cell
    drawing:add("rect", {
      x = x,
      y = y,
      width = cell,
      height = cell,
      fill = colour(link.gbps / most),
      stroke = cell >= 12 and svg.PAPER or "none",
    })
    if cell >= 34 then
      local style = { text_anchor = "middle", fill = link.gbps > most / 2 and "#fff" or "#000" }
      drawing:text(x + cell / 2, y + cell / 2 + 4, format_bandwidth(link.gbps), style)
    end
  end
end

---@param links {ranks: integer[], gbps: number}[]
---@param block integer how many ranks a cell stands for
---@return {ranks: integer[], gbps: number}[] links between cells
local function merge_links(links, block)
  local merged, by_cells = {}, {}
  for _, link in ipairs(links) do
    local a, b = math.floor(link.ranks[1] / block), math.floor(link.ranks[2] / block)
    local key = a .. " " .. b
    if not by_cells[key] then
      merged[#merged + 1] = { ranks = { a, b }, gbps = math.huge }
      by_cells[key] = merged[#merged]
    end
    by_cells[key].gbps = math.min(by_cells[key].gbps, math.max(link.gbps, 0))
  end
  return merged
end

---@param report distrun.CheckReport
---@return string svg
function heat_map.draw(report)
  local drawing = svg.new()
  local cell = math.min(SIDE / math.max(#report.ranks, 1), 70)
  local side = math.max(cell * #report.ranks, 140)
  local most = 1e-9
  for _, link in ipairs(report.links) do
    most = math.max(most, link.gbps)
  end
  drawing:text(
    24,
    30,
    "Bandwidth between ranks, in GB/s",
    { font_size = 17, font_weight = "bold", fill = svg.INK }
  )
  local block = math.max(math.ceil(#report.ranks / MOST_CELLS), 1)
  local note = block > 1
    and (" A cell has the slowest link between %d ranks and %d."):format(block, block)
  drawing:text(24, 50, "Grey is not measured. Ranks with findings are red." .. (note or ""))
  drawing:add("rect", {
    x = LEFT,
    y = TOP,
    width = cell * #report.ranks,
    height = cell * #report.ranks,
    fill = svg.GRID,
  })
  for _, link in ipairs(merge_links(report.links, block)) do
    draw_link(drawing, link, cell * block, most)
  end
  label_ranks(drawing, report, cell)
  for step = 0, LEGEND_STEPS - 1 do
    local y = TOP + side * step / LEGEND_STEPS
    local fill = colour(1 - step / (LEGEND_STEPS - 1))
    drawing:add(
      "rect",
      { x = LEFT + side + 24, y = y, width = 14, height = side / LEGEND_STEPS + 0.5, fill = fill }
    )
  end
  drawing:text(LEFT + side + 44, TOP + 10, report.links[1] and ("%.3g"):format(most) or "")
  drawing:text(LEFT + side + 44, TOP + side, "0")
  return drawing:finish(math.max(LEFT + side + 100, 460), TOP + side + 24)
end

return heat_map
