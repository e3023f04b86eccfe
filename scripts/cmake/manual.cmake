# Generates the module distrun.manual, which holds the docs for the REPL's :help. Run as a script.
file(GLOB pages ${docs}/*.md)
set(module "return {\n")
foreach(page IN LISTS pages)
  get_filename_component(name ${page} NAME)
  file(READ ${page} text)
  string(APPEND module "[\"${name}\"] = [=====[\n${text}]=====],\n")
endforeach()
file(WRITE ${output} "${module}}\n")
