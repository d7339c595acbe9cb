# Sourced by the other scripts. `prepare [EXTRA...]` makes .venv ready and puts it first on PATH.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)

prepare() {
    if [ "$(uname -sm)" != "Linux x86_64" ]; then
        echo "These scripts need torch_xla, which needs Linux on x86-64; this is $(uname -sm)." \
            "For the eager back end, run \`pip install .\`, then \`python -m ddpx.train strategy.backend=eager\`." >&2
        exit 1
    fi
    local python candidates=("$root/.venv/bin/python" python3 python3.13 python3.12 python3.11)
    # pyenv's shims run only the selected version, so look at the others that it has.
    candidates+=("${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-3]*/bin/python)
    [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
    for python in "${candidates[@]}"; do
        if "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
            "$python" "$root/scripts/install.py" "$@" || exit
            export PATH="$root/.venv/bin:$PATH"
            return
        fi
    done
    echo "ddpx needs Python 3.11 to 3.13 for torch_xla, and ${PYTHON:-python3} is none of them: install one, or set PYTHON to its path." >&2
    exit 1
}
