# shellcheck shell=bash
# bash completion for distrun. It takes the options and their values from the program itself.

_distrun() {
  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
  local commands="exec test bench check each report repl info ps status top" command='' choices='' help word
  [ "$current" != = ] || current=''
  [ "$previous" != = ] || previous=${COMP_WORDS[COMP_CWORD - 2]}
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ -n $command || $word != *.lua && $word != *.py && $word != exec && $word != each ]] || return 0 # the other words are the script's
    [[ -n $command || " $commands " != *" $word "* ]] || command=$word
  done
  help=$("$1" --help && "$1" ${command:+"$command"} --help) 2>/dev/null
  case $previous in
  --device | --backend | --bind | --launcher) # the program answers a wrong value with the right ones
    choices=$("$1" "$previous" '?' 2>&1 | sed -n 's/.* must be one of \(.*\), not .*/\1/p' | tr -d ,)
    ;;
  --iface) choices=$(ls /sys/class/net) ;;
  *)
    if [[ $previous == -* ]] && grep -qE -- "^ +(-., )?$previous(,| [<A-Z])" <<<"$help"; then
      return 0 # a value, which may be a file
    elif [[ $current == -* ]]; then
      choices=$(grep -oE -- '^ +(-.( [A-Z]+)?, )?--[a-z-]+' <<<"$help" | grep -oE -- '--[a-z-]+' | sort -u)
    elif [ "$command" = bench ]; then
      choices="all $(grep -A1 'An OP is' <<<"$help" | tail -n 1)"
    elif [ -z "$command" ]; then
      choices=$commands
    fi
    ;;
  esac
  mapfile -t COMPREPLY < <(
    compgen -W "$choices" -- "$current"
    [[ $choices != "$commands" ]] || compgen -f -- "$current"
  )
}

complete -o default -o filenames -F _distrun distrun
