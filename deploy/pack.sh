#!/usr/bin/env bash
# Pack Python, psembed and its dependencies into the archive given, for spark-submit's --archives.
# Run it on the executors' kind of system and processor. PySpark is left out: the cluster's Spark brings its own.
set -euo pipefail
archive=$1
source=$(cd "$(dirname "$0")/.." && pwd)
# PySpark needs the same minor version of Python on the driver and the executors.
version=$("${PYTHON:-python3}" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "packing needs micromamba, mamba or conda, for a Python that can be moved" >&2
  exit 1
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$conda" create --yes --quiet --prefix "$scratch/env" --override-channels --channel conda-forge "python=$version" pip
"$scratch/env/bin/python" - "$source/setup.cfg" > "$scratch/requirements.txt" <<'PYTHON'
import configparser, sys
setup = configparser.ConfigParser()
setup.read(sys.argv[1])
extras = setup["options.extras_require"]
lines = (setup["options"]["install_requires"] + extras["networks"] + extras["xgboost"]).splitlines()
print(*(line for line in lines if not line.startswith("pyspark")), sep="\n")
PYTHON
"$scratch/env/bin/python" -m pip install --quiet --requirement "$scratch/requirements.txt"
"$scratch/env/bin/python" -m pip install --quiet --no-deps "$source"
mkdir -p "$(dirname "$archive")"
tar --create --directory "$scratch/env" . | gzip --fast > "$archive"
echo "wrote $archive"
