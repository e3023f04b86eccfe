# shellcheck shell=bash
# Shared by the scripts: where things are, and installing what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck disable=SC2034
build=${DISTRUN_BUILD_DIR:-$root/build}

say() { printf '%s\n' "$*" >&2; }

die() {
  say "$(basename "$0"): $*"
  exit 1
}

as_root() {
  if [ "$(id -u)" -eq 0 ]; then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "run this as root, and then try again: $*"
  fi
}

# Runs a command without its output, unless it fails.
quietly() {
  local output
  output=$("$@" 2>&1 </dev/null) || {
    say "$output"
    die "this failed: $*"
  }
}

# Installs those of these Debian packages that are missing. Elsewhere, the tools say what they lack.
need_packages() {
  command -v dpkg-query >/dev/null || return 0
  local package installed missing=()
  # shellcheck disable=SC2016
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
  for package in "$@"; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "Installing ${missing[*]}"
  # One unreachable source should not stop us; the installation fails by itself if it must.
  as_root apt-get update -qq </dev/null >/dev/null || true
  quietly as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# need_conda NAME PACKAGE...: installs programs from conda-forge, and puts them on the PATH.
need_conda() {
  local prefix=$root/build/tools/$1
  shift
  if [ "$(cat "$prefix/packages" 2>/dev/null)" != "$*" ]; then
    local conda
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
      die "$* come from conda-forge; install micromamba, mamba or conda first"
    say "Installing $*"
    rm -rf "$prefix"
    quietly "$conda" create -y -q -p "$prefix" --override-channels -c conda-forge "$@"
    printf '%s\n' "$*" >"$prefix/packages"
  fi
  PATH=$prefix/bin:$PATH
}
