-- The page's style sheet. Our plots have fixed colours, so that they can be saved by themselves. The
-- last rules replace those by the page's, which follow the reader's choice of light or dark.
local svg = require "distrun.util.svg"

local SHEET = [[
:root { color-scheme: light dark; --page: #f4f5f7; --card: #fff; --ink: #1f2328; --muted: #59636e;
  --line: #e3e7eb; --ok: #1a7f37; --ok-back: #dcf7e3; --bad: #cf222e; --bad-back: #ffebe9; --link: #0969da; }
@media (prefers-color-scheme: dark) {
  :root { --page: #0d1117; --card: #161b22; --ink: #e6edf3; --muted: #9aa4af; --line: #30363d;
    --ok: #56d364; --ok-back: #12301c; --bad: #ff7b72; --bad-back: #3d1619; --link: #79b8ff; }
  figure polyline, figure circle { filter: brightness(1.35); }
}
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 1080px; padding: 32px 20px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0 0 4px; font-size: 28px; letter-spacing: -0.02em; }
h1 .badge { margin-left: 10px; font-size: 15px; vertical-align: 4px; }
h2 { margin: 0 0 10px; font-size: 19px; }
h3 { margin: 22px 0 6px; font-size: 15px; }
p { margin: 6px 0; }
a { color: inherit; text-decoration: none; }
section, .card { background: var(--card); border: 1px solid var(--line); border-radius: 10px; }
section { margin-top: 18px; padding: 20px 24px; }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(260px, 1fr)); gap: 14px; margin-top: 20px; }
.card { height: 100%; padding: 14px 18px; border-top: 3px solid var(--ok); }
.card.bad { border-top-color: var(--bad); }
.card:hover h2 { color: var(--link); }
.card h2 { display: flex; justify-content: space-between; align-items: center; gap: 8px; margin: 0; font-size: 16px; }
.muted, th, footer { color: var(--muted); font-size: 13px; }
footer { margin-top: 20px; text-align: center; }
.badge { padding: 2px 10px; border-radius: 20px; font-size: 12px; font-weight: 600;
  white-space: nowrap; letter-spacing: 0; }
.badge.ok { color: var(--ok); background: var(--ok-back); }
.badge.bad { color: var(--bad); background: var(--bad-back); }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px; overflow-wrap: break-word; }
th, td { padding: 7px 14px 7px 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top; }
tr:last-child td { border-bottom: 0; }
th { font-weight: 600; white-space: nowrap; }
td:last-child { overflow-wrap: anywhere; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.name { white-space: nowrap; font-weight: 600; }
pre { margin: 6px 0; padding: 10px 14px; border-radius: 6px; background: var(--page); white-space: pre-wrap;
  font: 12.5px/1.5 ui-monospace, Menlo, Consolas, monospace; }
details { margin-top: 8px; }
summary { cursor: pointer; color: var(--link); font-size: 14px; }
figure { margin: 8px 0; }
figure svg { display: block; max-width: 100%; height: auto; font-family: inherit; }
]]

local rules = { SHEET }
for name, colour in pairs {
  ink = svg.INK,
  muted = svg.MUTED,
  line = svg.GRID,
  card = svg.PAPER,
  bad = svg.ALERT,
} do
  for _, property in ipairs { "fill", "stroke" } do
    rules[#rules + 1] = ('svg [%s="%s"] { %s: var(--%s); }\n'):format(
      property,
      colour,
      property,
      name
    )
  end
end
return table.concat(rules)
