#!/bin/sh
# Installs torch's CPU build on a Linux machine that has no GPU. PyPI's build brings gigabytes of CUDA.
#   cpu-torch.sh VENV       from the root of the checkout
# If no CPU build can be had, this says so and succeeds, and the caller's install takes PyPI's.
set -eu
python=$1/bin/python
index=${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}

has_gpu() {
    [ -e /dev/nvidiactl ] || nvidia-smi -L >/dev/null 2>&1
}

case ${TORCH_BUILD:-} in
    cpu) ;;
    cuda) exit 0 ;;
    "") if [ "$(uname)" != Linux ] || has_gpu; then exit 0; fi ;;
    *)
        echo "TORCH_BUILD is $TORCH_BUILD. Set it to cpu or cuda, or leave it unset." >&2
        exit 2
        ;;
esac

pin=$(grep '^torch==' constraints.txt)
# Any build of the pinned release that is already there stays.
present=$("$python" -c 'from importlib.metadata import version; print(version("torch"))' 2>/dev/null) || true
[ "torch==${present%+*}" != "$pin" ] || exit 0

# Torch's own dependencies are left to the caller's install, so that they come from the usual index.
install() {
    said=$("$python" -m pip install --quiet --no-compile --no-deps "$@" "$pin+cpu" 2>&1)
}

echo "Looking for torch's CPU build. For a virtual environment that will meet a GPU, set TORCH_BUILD=cuda."
# The sources that pip is set to use come first, since a firewall may let nothing else through.
install || install --index-url "$index" --retries 1 --timeout 15 ||
    echo "No $pin+cpu could be had from pip's sources or from $index. PyPI's build takes" \
        "several gigabytes. To name a mirror of the CPU builds, set TORCH_CPU_INDEX." \
        "pip said: $said" >&2
