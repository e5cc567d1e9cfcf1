#!/bin/bash
# Adds oneDNN, and a module over PyPI's MKL that stands in for imkl, to the root of source_root.sh.
# usage: optimised_root.sh DEST      (as root; optimised_build.py calls it)
set -euo pipefail
version=2023.2.0 here=$(dirname "$(realpath "$0")")
mkl=/opt/imkl/mkl/$version site=$1/root/site
"$1/run" DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends libdnnl-dev libideep-dev > /dev/null
python3 -m pip install -q --no-deps --ignore-installed --prefix "$1/root$mkl" mkl{,-include}==$version

# As Intel's installer lays it out.
mkdir -p "$1/root$mkl/lib/intel64" "$site/modules/imkl"
(cd "$1/root$mkl/lib" && mv libmkl_* intel64 && cd intel64 && for file in *.so.2; do ln -sfn "$file" "${file%.2}"; done)
cat > "$site/modules/imkl/$version.lua" <<MODULE
setenv("EBROOTIMKL", "/opt/imkl"); setenv("EBVERSIONIMKL", "$version"); setenv("MKLROOT", "$mkl")
prepend_path("LD_LIBRARY_PATH", "$mkl/lib/intel64"); prepend_path("LIBRARY_PATH", "$mkl/lib/intel64")
prepend_path("CPATH", "$mkl/include"); prepend_path("CMAKE_PREFIX_PATH", "$mkl")
MODULE
cp "$here/PyTorch-2.6.0-optimised.eb" "$(python3 -c 'import sys; print(sys.prefix)')/easybuild/easyconfigs/i/imkl/imkl-$version.eb" "$site"
touch "$1/optimised-ready"
