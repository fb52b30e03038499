#!/usr/bin/env bash
# install.sh VENV FOLDER: makes FOLDER an environment with the torch and Triton that GPU users get,
# and builds the stand-in runtime there. All other packages are those of VENV.
set -euo pipefail
venv=$(realpath "$1") folder=$(realpath -m "$2") here=$(dirname "$0")
site() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$venv/bin/python" -m venv --without-pip "$folder"
packages=$(site "$folder")
if [ ! -e "$packages/others.pth" ]; then
  version=$("$venv/bin/python" -c 'from importlib.metadata import version; print(version("torch"))')
  "$venv/bin/pip" --python "$folder" install --quiet --no-compile "torch===${version%+*}"
  echo "import site; site.addsitedir('$(site "$venv")')" > "$packages/others.pth"
fi
mkdir -p "$folder/stand-in"
g++ -std=c++17 -O1 -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$folder/stand-in/libcuda.so.1" \
  -I"$packages/nvidia/cu13/include" -I"$packages/triton/backends/nvidia/include" "$here"/csrc/*.cpp -ldl
