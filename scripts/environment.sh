#!/bin/sh
# Makes the virtual environment and installs this checkout into it, unless that is already done.
#   environment.sh VENV [EXTRAS]       from the root of the checkout
# The bench extra is always installed, so that `pytest --benchmark-only` works after any make target.
set -eu
venv=$1
extras=${2:-}

# The first Python of 3.11 or later that has the modules named.
find_python() {
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.14 python}; do
        if "$candidate" -c "import sys, $1; sys.exit(sys.version_info < (3, 11))" 2>/dev/null; then
            echo "$candidate"
            return 0
        fi
    done
    return 1
}

# Debian and Ubuntu ship the part of venv that installs pip as a package of its own, which takes root.
make_without_ensurepip() {
    "$1" -m venv --without-pip "$venv"
    "$1" -m pip --python "$venv/bin/python" install --quiet pip 2>/dev/null && return 0
    echo "Fetching pip from bootstrap.pypa.io."
    "$1" -c 'import sys, urllib.request as u; sys.stdout.buffer.write(u.urlopen(sys.argv[1], timeout=60).read())' \
        https://bootstrap.pypa.io/pip/pip.pyz >"$venv/pip.pyz"
    "$venv/bin/python" "$venv/pip.pyz" install --quiet pip
    rm "$venv/pip.pyz"
}

make_environment() {
    if [ -z "${PYTHON:-}" ] && ! find_python ensurepip >/dev/null; then
        sh scripts/system-packages.sh python
    fi
    echo "Making the virtual environment $venv."
    rm -f "$venv"/.installed*
    if python=$(find_python ensurepip); then
        "$python" -m venv "$venv"
    elif python=$(find_python venv); then
        make_without_ensurepip "$python"
    elif [ -z "${PYTHON:-}" ] && command -v uv >/dev/null; then
        uv venv --seed --allow-existing --python '>=3.11' "$venv"
    else
        echo "durabench needs Python 3.11 or later, and ${PYTHON:-what is here} is not that." >&2
        echo "Install it or uv, or name one: make run PYTHON=/path/to/python3.12" >&2
        exit 2
    fi
}

"$venv/bin/python" -c "import pip" 2>/dev/null || make_environment

# By content, since a checkout changes the times of files that it did not change. An install with
# extras also serves a run with none.
state=$({ pwd -P; cat pyproject.toml constraints.txt; } | cksum)
stamp="$venv/.installed${extras:+-$extras}"
if [ "$(cat "$stamp" 2>/dev/null)" != "$state" ] || [ ! -x "$venv/bin/durabench" ] ||
    [ ! -x "$venv/bin/pytest-benchmark" ]; then
    wanted="bench${extras:+,$extras}"
    echo "Installing durabench[$wanted] into $venv. The first time, torch makes this slow."
    sh scripts/cpu-torch.sh "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --constraint constraints.txt \
        --editable ".[$wanted]"
    # pip would compile on one core, and thousands of modules that are never imported. As with pip,
    # one that this Python cannot parse is no error.
    "$venv/bin/python" -m compileall -qq -j 0 -x '/site-packages/.*(/tests/|transformers/models/(?!auto))' \
        "$venv"/lib/python*/site-packages src >/dev/null 2>&1 || true
    echo "$state" | tee "$stamp" >"$venv/.installed"
fi
