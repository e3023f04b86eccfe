# shellcheck shell=bash
# Installs the other launchers and libraries, from conda-forge where they set a variable to their prefix.
# shellcheck disable=SC2034,SC2154

# The programs of sshd, munge and Slurm, for scripts/simulate-hosts. Installing them must not start
# them on this machine, now or at its next boot.
need_servers() {
  local policy=/usr/sbin/policy-rc.d package new=()
  for package in openssh-server munge slurmctld slurmd; do
    [ -e "/usr/sbin/${package/openssh-server/sshd}" ] || [ -e "/usr/sbin/${package}d" ] || new+=("$package")
  done
  (
    if [ ${#new[@]} -gt 0 ] && [ ! -e $policy ]; then
      trap 'as_root rm $policy' EXIT
      printf '#!/bin/sh\nexit 101\n' | as_root install /dev/stdin $policy
    fi
    need_packages openssh-{server,client} munge slurm{ctld,d,-client}
  )
  for package in "${new[@]}"; do
    as_root systemctl disable "${package/openssh-server/ssh}" >/dev/null 2>&1 || true
  done
}

need_torch() {
  (need_conda torch "pytorch-cpu=2.*" "libblas=*=*openblas" python=3.12 numpy safetensors)
  torch=$root/build/tools/torch
}

need_openmpi5() {
  (need_conda openmpi "openmpi=5.*" ucc ucx)
  openmpi5=$root/build/tools/openmpi
}

need_mpich() {
  (need_conda mpich "mpich=5.*")
  mpich=$root/build/tools/mpich
}
