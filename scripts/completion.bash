# shellcheck shell=bash
# bash completion for distrun. It takes the options from the program's own help.

_distrun() {
  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
  local commands="exec test bench check repl info ps status" command='' choices='' help word
  [ "$current" != = ] || current=''
  [ "$previous" != = ] || previous=${COMP_WORDS[COMP_CWORD - 2]}
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ -n $command || $word != *.lua && $word != *.py && $word != exec ]] || return 0 # the rest is not ours
    [[ -n $command || " $commands " != *" $word "* ]] || command=$word
  done
  help=$("$1" --help && "$1" ${command:+"$command"} --help) 2>/dev/null
  case $previous in
  --device) choices="auto cpu cuda rocm npu" ;;
  --backend) choices="auto shm gloo mpi nccl ccl hccl" ;;
  --bind) choices="auto none core numa" ;;
  --launcher) choices="auto none" ;;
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
