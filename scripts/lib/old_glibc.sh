# shellcheck shell=bash
# Builds distrun for an old glibc, with conda-forge's compiler and sysroot. It needs lib/setup.sh.
# Debian's static libraries name no versions of glibc's symbols, so they link against the old one too.
# shellcheck disable=SC2154

glibc_version=2.28
old=$build/glibc-$glibc_version
linked=(libluajit-5.1-dev libuv1-dev lua-luv-dev libjansson-dev lua-argparse libedit-dev
  libncurses-dev libbsd-dev libmd-dev libsodium-dev)
headers_only=(libpmix-dev libhwloc-dev libdw-dev libelf-dev)

# fetch_source POOL_PATH SHA256 FOLDER unpacks a file of Debian's pool, from the mirror that apt uses.
fetch_source() {
  [ ! -d "$3" ] || return 0
  local uri
  uri=$(apt-get download --print-uris libgloo-dev | cut -d"'" -f2)
  if [ -z "$uri" ]; then
    quietly as_root apt-get update -qq
    uri=$(apt-get download --print-uris libgloo-dev | cut -d"'" -f2)
  fi
  quietly /usr/lib/apt/apt-helper download-file "${uri%%/pool/*}/pool/main/$1" "$3.tar" "SHA256:$2"
  mkdir -p "$3.new"
  tar -xf "$3.tar" -C "$3.new"
  mv "$3.new" "$3"
}

# The compiler must see these packages' files, and none of the system's own glibc.
gather_libraries() {
  local file
  while read -r file; do
    if [ ! -d "$file" ] || [ -L "$file" ]; then
      cp -L -r --parents --preserve=timestamps "$file" "$old"
    fi
  done < <(dpkg-query -L "${linked[@]}" "${headers_only[@]}" | grep -E '/include/|\.a$|/5\.1/argparse')
}

# That of Debian 13, with only its TCP transport.
build_gloo() {
  fetch_source 'g/gloo/gloo_0.0~git20231202.5354032.orig.tar.xz' \
    66d6fadb7b07cfcff08f74ae2acfab504e780d6b7536ee74d2011718cda25030 "$old/gloo"
  [ ! -f "$old/usr/lib/libgloo.a" ] || return 0
  quietly cmake -S "$old/gloo" -B "$old/gloo/build" "${compilers[@]}" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_INSTALL_PREFIX="$old/usr" -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_CXX_FLAGS="-include cstdint"
  quietly cmake --build "$old/gloo/build" --parallel "$(nproc)" --target install
}

# Leaves a build in $old/build, and busted's lfs.so in $old.
build_for_old_glibc() {
  need_packages cmake make xz-utils libgloo-dev "${linked[@]}" "${headers_only[@]}"
  need_conda glibc "gxx_impl_linux-$(uname -m | sed s/x86_64/64/)=14" \
    "sysroot_linux-$(uname -m | sed s/x86_64/64/)=$glibc_version" patchelf
  local cc cxx libraries
  cc=$(command -v "$(uname -m)-conda-linux-gnu-gcc")
  cxx=${cc%gcc}g++
  compilers=(-DCMAKE_C_COMPILER="$cc" -DCMAKE_CXX_COMPILER="$cxx")
  libraries=$old/usr/lib/$(uname -m)-linux-gnu
  mkdir -p "$old"
  gather_libraries
  build_gloo
  fetch_source l/lua-filesystem/lua-filesystem_1.8.0.orig.tar.gz \
    a1b7cf748ef2cdb6d75ebaa82a9c91b383fabc541b96febb1f9de98f06b8c188 "$old/lfs"
  quietly "$cc" -O2 -fPIC -shared -I"$old/usr/include/luajit-2.1" "$old"/lfs/*/src/lfs.c -o "$old/lfs.so"
  DISTRUN_BUILD_DIR=$old/build "$root/scripts/build" "${compilers[@]}" -DCMAKE_PREFIX_PATH="$old/usr" \
    -DCMAKE_LIBRARY_PATH="$libraries" \
    -DCMAKE_INCLUDE_PATH="$libraries/pmix2/include;$old/usr/include/$(uname -m)-linux-gnu" \
    -DCMAKE_C_FLAGS="-isystem $old/usr/include/$(uname -m)-linux-gnu" -DCMAKE_C_STANDARD_LIBRARIES="-lrt -lutil" \
    -DCMAKE_MODULE_LINKER_FLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
}
