#!/usr/bin/env bash
# Get what `make setup` needs and pip cannot install.
#   prerequisites.sh venv PYTHON   checks that Python, and installs its venv module if that is missing
#   prerequisites.sh java VENV     finds or installs Java 17 or later, and links it as VENV/bin/java
set -euo pipefail

has() { command -v "$1" >/dev/null; }

# sudo is used only where it needs no password, or has a terminal to ask for one.
as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"
  elif has sudo && { [ -t 0 ] || sudo -n true 2>/dev/null; }; then sudo "$@"
  else return 1
  fi
}

apt_install() {
  as_root apt-get update -qq || true  # one broken source must not hide the others
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

ensure_venv() {
  local python=$1 package
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "psembed needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12" >&2
    exit 1
  }
  "$python" -c 'import ensurepip' 2>/dev/null && return
  package=$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')
  echo "Installing $package, which Debian and Ubuntu ship apart from Python."
  has apt-get && apt_install "$package" && return
  echo "$python cannot make a virtual environment. Run this, then make again: sudo apt-get install $package" >&2
  exit 1
}

# Link the first of these programs that is Java 17 or later.
link_java() {
  local java facts version
  for java in "$@"; do
    facts=$("$java" -XshowSettings:properties -version 2>&1) || continue
    version=$(sed -n 's/^ *java.specification.version = \([0-9]*\).*/\1/p' <<<"$facts")
    [ "${version:-0}" -ge 17 ] || continue
    ln -sf "$(sed -n 's/^ *java.home = //p' <<<"$facts")/bin/java" "$venv/bin/java"
    return
  done
  return 1
}

# A package manager may leave an older Java as the one on the PATH.
link_installed_java() {
  link_java "${JAVA_HOME:-}/bin/java" java "$venv/jvm/bin/java" /usr/lib{,64}/jvm/*/bin/java \
    {/opt/homebrew,/usr/local,/home/linuxbrew/.linuxbrew}/opt/openjdk*/bin/java
}

install_system_java() {
  if has apt-get; then apt_install "openjdk-$1-jre-headless"
  elif has dnf; then
    as_root dnf install --assumeyes "java-$1-openjdk-headless" ||
      as_root dnf install --assumeyes "java-$1-amazon-corretto-headless"
  elif has zypper; then as_root zypper --non-interactive install "java-$1-openjdk-headless"
  elif has pacman; then as_root pacman --sync --noconfirm "jre$1-openjdk-headless"
  elif has brew; then brew install "openjdk@$1"
  else return 1
  fi
}

ensure_java() {
  local venv=$1 version conda
  link_installed_java && return
  echo "Spark needs Java 17 or later. Installing it."
  for version in 17 21; do  # a distribution may have only one of them
    install_system_java $version && link_installed_java && return
  done
  for conda in micromamba mamba conda; do
    has $conda || continue
    $conda create --yes --quiet --prefix "$venv/jvm" --override-channels --channel conda-forge openjdk=17 &&
      link_installed_java && return
  done
  cat >&2 <<'TEXT'
Java could not be installed. Run one of these, then make again:
  sudo apt-get install openjdk-17-jre-headless   # Debian, Ubuntu
  sudo dnf install java-21-openjdk-headless      # Fedora, RHEL
  brew install openjdk@17                        # macOS
TEXT
  exit 1
}

"ensure_$1" "$2"
