#!/bin/bash
# Adds what PyTorch's CUDA files need to the root of source_root.sh, once the toolkit is in its /opt/cuda.
# usage: cuda_root.sh DEST      (as root; cuda_kernels.py calls it)
set -euo pipefail
"$1/run" DEBIAN_FRONTEND=noninteractive bash -euo pipefail <<'INSIDE'
sed -i 's/ main$/ main contrib/' /etc/apt/sources.list
apt-get update -qq
apt-get install -y -qq --no-install-recommends g++-13 libcutlass-dev > /dev/null

toolkit=/opt/cuda
ln -sfn targets/x86_64-linux/include $toolkit/include
ln -sfn targets/x86_64-linux/lib $toolkit/lib64
# CMake insists on NVTX, whose headers conda-forge lacks for this release. No CUDA file includes them.
touch $toolkit/include/nvToolsExt.h
ln -sfn libnvToolsExt.so.1 $toolkit/lib64/libnvToolsExt.so
# glibc 2.41 declares these functions too, and this toolkit is older.
sed -i -E 's/^(extern __DEVICE_FUNCTIONS_DECL__ .* (sin|cos)pif?\((double|float) x\));/\1 noexcept(true);/' \
  $toolkit/include/crt/math_functions.h
mkdir -p /site/modules/CUDA
cat > /site/modules/CUDA/12.6.lua <<MODULE
setenv("EBROOTCUDA", "$toolkit"); setenv("EBVERSIONCUDA", "12.6"); setenv("CUDA_HOME", "$toolkit")
prepend_path("PATH", "$toolkit/bin")
MODULE
INSIDE
touch "$1/cuda-ready"
