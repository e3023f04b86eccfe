-- Assertions about errors, light enough to load on every rank.
local raises = {}

-- The call must raise a string that has `text` and blames the caller: this file, or the spec.
function raises.misuse(text, body, ...)
  local ok, problem = pcall(body, ...)
  assert(not ok, "no error, where one should say: " .. text)
  local fits = type(problem) == "string"
    and problem:find(text, 1, true)
    and problem:find "^[^:]*tests/[%w_/]+%.lua:%d+: "
  if not fits then
    error(("expected a misuse that says %q, got: %s"):format(text, tostring(problem)), 2)
  end
end

-- The call must raise a failure of this kind, with these culprits. Gives the failure.
function raises.failure(kind, ranks, body, ...)
  local ok, problem = pcall(body, ...)
  if
    ok
    or type(problem) ~= "table"
    or problem.kind ~= kind
    or table.concat(problem.ranks, ",") ~= table.concat(ranks, ",")
  then
    local got = ok and "no error" or ("%s (%s)"):format(tostring(problem), tostring(problem.kind))
    error(("expected %s of ranks %s, got %s"):format(kind, table.concat(ranks, ","), got), 2)
  end
  return problem
end

return raises
