#!/bin/bash
# A Debian 13 root in which real eb really compiles PyTorch 2.6.0, from Debian's source and against Debian's libraries.
# usage: source_root.sh DEST      (as root; source_install.py calls it)
# makes: DEST/eb, which runs eb there, and DEST/run, which runs any command there. Both take NAME=VALUE words first.
# DEST/root/site is /site inside.
set -euo pipefail
mkdir -p "$1"; dest=$(realpath "$1"); root=$dest/root; here=$(dirname "$(realpath "$0")")
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -1)
command -v debootstrap > /dev/null || apt-get install -y -qq debootstrap
[ -x "$root/bin/bash" ] || debootstrap --variant=minbase trixie "$root" "$mirror" > /dev/null
printf 'deb %s trixie main\ndeb-src %s trixie main\n' "$mirror" "$mirror" > "$root/etc/apt/sources.list"
cp -L /etc/hosts /etc/resolv.conf "$root/etc/"

cat > "$dest/run" <<RUN
#!/bin/bash
exec unshare -m bash -c 'for folder in proc sys dev; do mount --rbind /\$folder "\$0/\$folder"; done; exec chroot "\$0" "\$@"' \\
  "$root" env -u CI -u TMPDIR PATH=/opt/eb/bin:/usr/bin:/usr/sbin HOME=/site/home LC_ALL=C.UTF-8 \\
  LMOD_CMD=/usr/share/lmod/lmod/libexec/lmod MODULEPATH=/site/modules EASYBUILD_PREFIX=/site/prefix \\
  EASYBUILD_SOURCEPATH=/site/sources EASYBUILD_ROBOT_PATHS=/site EASYBUILD_OUTPUT_STYLE=basic EASYBUILD_IGNORE_CHECKSUMS=1 \\
  EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES=1 "\$@"
RUN
cat > "$dest/eb" <<EB
#!/bin/bash
variables=(); while [[ \$1 == [A-Z]*=* ]]; do variables+=("\$1"); shift; done
exec "$dest/run" "\${variables[@]}" eb "\$@"
EB
chmod +x "$dest/run" "$dest/eb"
mkdir -p "$root"/site/{home,sources,modules/OpenBLAS}
cp "$here/PyTorch-2.6.0-source.eb" "$root/site/"
python3 -m pip wheel -q --no-deps -w "$root/site/wheels" pytest-flakefinder easybuild-{framework,easyblocks}==5.4.1

"$dest/run" DEBIAN_FRONTEND=noninteractive PIP_NO_INDEX=1 PIP_FIND_LINKS=/site/wheels bash -euo pipefail <<'INSIDE'
apt-get update -qq
apt-get install -y -qq --no-install-recommends g++ make cmake ninja-build ccache patch xz-utils unzip bzip2 file lmod \
  dpkg-dev flatbuffers-compiler protobuf-compiler pybind11-dev nlohmann-json3-dev python-is-python3 \
  lib{cpuinfo,cpp-httplib,eigen3,fmt,fp16,flatbuffers,fxdiv,onnx,openblas,protobuf,protoc,psimd,pthreadpool,sleef}-dev \
  python3-{dev,venv,pip,wheel,setuptools,numpy,yaml,pybind11,psutil,typing-extensions,sympy,networkx,jinja2,fsspec,filelock} \
  python3-{expecttest,hypothesis,parameterized,pytest,pytest-rerunfailures,pytest-subtests,pytest-xdist,xmlrunner} > /dev/null
pip install -q --break-system-packages --root-user-action=ignore pytest-flakefinder
python3 -m venv --system-site-packages /opt/eb
/opt/eb/bin/pip install -q easybuild-framework easybuild-easyblocks

cd "$(mktemp -d)"
apt-get source -qq pytorch=2.6.0+dfsg-7 > /dev/null
mv pytorch-2.6.0+dfsg pytorch-v2.6.0 && cd pytorch-v2.6.0
# Debian installs the libraries system-wide. We want them beside the Python package, as upstream has them.
patch -s -R -p1 < debian/patches/2000-version.patch
sed -i '/^option(HAVE_SOVERSION/s/ ON)/ OFF)/; /^set(CMAKE_VERBOSE_MAKEFILE ON)/d' CMakeLists.txt
sed -i 's/^set(CMAKE_INSTALL_RPATH "")/set(CMAKE_INSTALL_RPATH "${_rpath_portable_origin}")/' cmake/Dependencies.cmake
sed -i "s/max_jobs, '-v'\]/max_jobs]/" tools/setup_helpers/cmake.py
# One set of CPU kernels instead of three, unless the easyconfig asks for all.
sed -i -E 's/if\((CXX_AVX(2|512)_FOUND)\)/if(\1 AND USE_ALL_CPU_KERNELS)/' cmake/Codegen.cmake
(cd torch/csrc/jit/serialization && flatc --cpp --gen-mutable --scoped-enums mobile_bytecode.fbs)
echo '{}' > test/.pytorch-disabled-tests.json
rm -rf .pc
tar -C .. -cf - pytorch-v2.6.0 | gzip -1 > /site/sources/pytorch-v2.6.0.tar.gz
rm -rf "$(dirname "$PWD")"
echo 'setenv("EBROOTOPENBLAS", "/usr"); setenv("EBVERSIONOPENBLAS", "0.3.29")' > /site/modules/OpenBLAS/0.3.29.lua
INSIDE
touch "$dest/ready"
