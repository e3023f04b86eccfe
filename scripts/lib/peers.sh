# shellcheck shell=bash
# Installs the other launchers and libraries, from conda-forge. Each sets a variable to its prefix.
# shellcheck disable=SC2034,SC2154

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
