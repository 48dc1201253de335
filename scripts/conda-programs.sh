#!/bin/sh
# Installs MinIO and rclone from conda-forge into the virtual environment, for --fs s3fs and --fs rclone.
# Debian has no MinIO. Never fails for want of them: durabench reports what it then cannot test.
#   conda-programs.sh VENV
set -u
venv=$1
PATH="$venv/bin:$PATH"
command -v minio >/dev/null && command -v rclone >/dev/null && exit 0

for manager in micromamba mamba conda; do
    command -v "$manager" >/dev/null || continue
    echo "Installing minio-server and rclone from conda-forge with $manager."
    if "$manager" create --yes --quiet --prefix "$(cd "$venv" && pwd)/conda" --override-channels \
        --channel conda-forge minio-server rclone </dev/null; then
        ln -sf ../conda/bin/minio ../conda/bin/rclone "$venv/bin/"
        exit 0
    fi
done
echo "Left out minio-server and rclone, which are for --fs s3fs and --fs rclone. They take micromamba or conda."
