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

# The oldest PyTorch that we support, on the oldest Python that it has a build for.
need_old_torch() {
  (need_conda torch_old "pytorch-cpu=2.4.*" "libblas=*=*openblas" python=3.9 numpy)
}

need_trainers() {
  (need_conda trainers "pytorch-cpu=2.*" "libblas=*=*openblas" python=3.12 transformers accelerate lightning)
}

need_openmpi5() {
  (need_conda openmpi "openmpi=5.*" ucc ucx)
  openmpi5=$root/build/tools/openmpi
}

need_mpich() {
  (need_conda mpich "mpich=5.*")
  mpich=$root/build/tools/mpich
}

# unpack_wheel FOLDER PACKAGE PATTERN...: takes those files of a PyPI package, and installs nothing.
unpack_wheel() {
  local folder=$1 package=$2
  shift 2
  quietly "$torch/bin/python" -m pip download --no-deps --dest "$folder/wheel" "$package"
  quietly unzip -o "$folder"/wheel/*.whl "$@" -d "$folder"
  rm -r "$folder/wheel"
}

# The headers of NVML, HIP, Level Zero, AscendCL, HCCL and oneCCL, and the real libraries of those that
# can be had. They are only unpacked, so that no other job on this machine finds them.
need_vendors() {
  local folder=$root/build/tools/vendors ccl=2022.2.0 nvml=13.4.92
  need_packages unzip libfabric1
  [ "$(uname -m)" = x86_64 ] && [ ! -e "$folder/$ccl-$nvml" ] || return 0
  say "Fetching the vendors' headers and oneCCL"
  rm -rf "$folder"
  mkdir -p "$folder"
  (
    cd "$folder" || exit
    quietly apt-get download libamdhip64-{dev,5} libze-dev libze1 libhsa-runtime64-1 libhsakmt1 libdrm-amdgpu1
    for package in *.deb; do
      dpkg-deb --extract "$package" . && rm "$package"
    done
  )
  # The C API is in the first package, and a core that needs no SYCL in the second.
  unpack_wheel "$folder" "oneccl==$ccl" '*/libccl.so.2' '*/libccl_legacy_cpu.so'
  unpack_wheel "$folder" "oneccl-cpu==$ccl" '*/libccl.so.1'
  unpack_wheel "$folder" "oneccl-cpu-devel==$ccl" '*/include/oneapi/*'
  unpack_wheel "$folder" torch-npu==2.14.0 'torch_npu/include/third_party/acl/*' 'torch_npu/include/third_party/hccl/*'
  unpack_wheel "$folder" "nvidia-nvml-dev==$nvml" '*/nvml.h'
  cp -r "$folder"/*.data/data/* "$folder"
  touch "$folder/$ccl-$nvml"
}
