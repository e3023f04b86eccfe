std = "luajit"
max_line_length = 120
files["tests/spec"] = { std = "+busted", max_string_line_length = 160, max_code_line_length = 160 }
files["**/*_spec.lua"] = { std = "+busted" }
files["lua/meta"] = { max_line_length = false }
