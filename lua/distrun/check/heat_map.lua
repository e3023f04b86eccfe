-- The links of a check as SVG: a cell for each pair of ranks, coloured by its bandwidth.
local svg = require "distrun.util.svg"

local SIDE, LEFT, TOP, LEGEND_STEPS, BAD = 560, 150, 84, 40, "#cf222e"
-- From slow to fast, getting darker throughout.
local RAMP = { { 255, 236, 179 }, { 127, 205, 187 }, { 44, 127, 184 }, { 21, 52, 120 } }

---@param share number from 0 to 1
---@return string
local function colour(share)
  local place = math.min(share, 0.999) * (#RAMP - 1)
  local from, to, parts = RAMP[math.floor(place) + 1], RAMP[math.floor(place) + 2], {}
  for i = 1, 3 do
    parts[i] = from[i] + (to[i] - from[i]) * (place % 1)
  end
  return ("#%02x%02x%02x"):format(unpack(parts))
end

---@param drawing distrun.Drawing
---@param report distrun.CheckReport
---@param cell number
local function label_ranks(drawing, report, cell)
  local is_named, every = {}, math.ceil(16 / cell)
  for _, finding in ipairs(report.findings) do
    for _, rank in ipairs(finding.ranks) do
      is_named[rank] = true
    end
  end
  for i, each in ipairs(report.ranks) do
    local middle, fill = (i - 0.5) * cell, is_named[each.rank] and BAD or svg.MUTED
    if each.rank % every == 0 or is_named[each.rank] then
      local label = ("%s: %d"):format((each.host or ""):sub(1, 16), each.rank)
      drawing:text(LEFT - 8, TOP + middle + 4, label, { text_anchor = "end", fill = fill })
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

---@param report distrun.CheckReport
---@return string
return function(report)
  local drawing, most = svg.new(), 1e-9
  local cell = math.min(SIDE / math.max(#report.ranks, 1), 70)
  local side = math.max(cell * #report.ranks, 140)
  for _, link in ipairs(report.links) do
    most = math.max(most, link.gbps)
  end
  drawing:text(
    24,
    30,
    "Bandwidth between ranks, in GB/s",
    { font_size = 17, font_weight = "bold", fill = svg.INK }
  )
  drawing:text(24, 50, "Grey is not measured. Ranks with findings are red.")
  drawing:add("rect", {
    x = LEFT,
    y = TOP,
    width = cell * #report.ranks,
    height = cell * #report.ranks,
    fill = svg.GRID,
  })
  for _, link in ipairs(report.links) do
    for i = 1, 2 do
      local x, y = LEFT + link.ranks[i] * cell, TOP + link.ranks[3 - i] * cell
      drawing:add("rect", {
        x = x,
        y = y,
        width = cell,
        height = cell,
        fill = colour(link.gbps / most),
        stroke = "white",
        stroke_width = cell >= 12 and 1 or 0,
      })
      if cell >= 34 then
        local style = { text_anchor = "middle", fill = link.gbps > most / 2 and "white" or svg.INK }
        local format = link.gbps < 0.01 and "%.3f" or link.gbps < 10 and "%.2f" or "%.0f"
        drawing:text(x + cell / 2, y + cell / 2 + 4, format:format(link.gbps), style)
      end
    end
  end
  label_ranks(drawing, report, cell)
  for step = 0, LEGEND_STEPS - 1 do
    local y, fill = TOP + side * step / LEGEND_STEPS, colour(1 - step / (LEGEND_STEPS - 1))
    drawing:add(
      "rect",
      { x = LEFT + side + 24, y = y, width = 14, height = side / LEGEND_STEPS + 0.5, fill = fill }
    )
  end
  drawing:text(LEFT + side + 44, TOP + 10, report.links[1] and ("%.3g"):format(most) or "")
  drawing:text(LEFT + side + 44, TOP + side, "0")
  return drawing:finish(LEFT + side + 100, TOP + side + 24)
end
