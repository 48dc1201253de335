#!/bin/sh
# Installs the system packages that are missing, and says which it installs and which it leaves out.
# Never fails for want of one: durabench reports what it then cannot test.
#   system-packages.sh GROUP...        groups: run, test, python
set -u
PATH="$PATH:/usr/sbin:/sbin:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh"

# Group, what shows that it is there, its package for apt-get, dnf, pacman and zypper, and what it is
# for. A | parts alternatives, which are tried in turn.
table() {
    cat <<'TABLE'
run    mkfs.ext4   e2fsprogs   e2fsprogs   e2fsprogs   e2fsprogs   power cuts on ext4
run    mkfs.xfs    xfsprogs    xfsprogs    xfsprogs    xfsprogs    power cuts on XFS
run    mkfs.btrfs  btrfs-progs btrfs-progs btrfs-progs btrfsprogs  power cuts on btrfs
test   fusermount3 fuse3       fuse3       fuse3       fuse3       the tests on mounts that refuse calls
test   libfuse3.so libfuse3-3|libfuse3-4 fuse3-libs fuse3 libfuse3-3|libfuse3-4 the tests on mounts that refuse calls
test   sshfs       sshfs       fuse-sshfs  sshfs       sshfs       --fs sshfs
test   sftp-server openssh-sftp-server openssh-server openssh openssh-server --fs sshfs
test   socat       socat       socat       socat       socat       --fs sshfs
test   s3fs        s3fs        s3fs-fuse   s3fs-fuse   s3fs        --fs s3fs
test   linux.uml   user-mode-linux user-mode-linux user-mode-linux user-mode-linux --fs nfs
test   strace      strace      strace      strace      strace      tests that trace system calls
test   fio         fio         fio         fio         fio         the comparison with fio
test   git         git         git         git         git         the test of installing from git
test   chromium|chromium-browser|google-chrome chromium|chromium-browser chromium chromium chromium the tests of the page
python -           python3.13-venv|python3.12-venv|python3.11-venv|python3-venv python3.12|python3.11|python3 python python312|python311 the virtual environment
TABLE
}

alternatives() { echo "$1" | tr '|' ' '; }

present() {
    for name in $(alternatives "$1"); do
        case $name in
        -) ;;
        *.so) ldconfig -p 2>/dev/null | grep -qF "$name" && return 0 ;;
        *) command -v "$name" >/dev/null && return 0 ;;
        esac
    done
    return 1
}

# A line for each that is missing: what would show it, its package here, and what it is for.
missing() {
    table | while read -r group sign apt dnf pacman zypper purpose; do
        case " $groups " in *" $group "*) ;; *) continue ;; esac
        case $manager in
        dnf) package=$dnf ;;
        pacman) package=$pacman ;;
        zypper) package=$zypper ;;
        *) package=$apt ;;
        esac
        present "$sign" || echo "$sign $package $purpose"
    done
}

install_one() {
    for name in $(alternatives "$1"); do
        # shellcheck disable=SC2086
        if $as_root env DEBIAN_FRONTEND=noninteractive $install "$name" </dev/null >>"$log" 2>&1; then
            echo "Installed the system package $name."
            return 0
        fi
    done
    tail -n 3 "$log"
    return 1
}

groups=$*
manager=
for candidate in apt-get dnf pacman zypper; do
    command -v "$candidate" >/dev/null && manager=$candidate && break
done
case $manager in
apt-get) install="apt-get install -y --no-install-recommends -o DPkg::Lock::Timeout=120" ;;
dnf) install="dnf install -y" ;;
pacman) install="pacman -S --needed --noconfirm" ;;
zypper) install="zypper --non-interactive install" ;;
esac

wanted=$(missing)
[ -n "$wanted" ] || exit 0
names=$(echo "$wanted" | cut -d' ' -f2 | cut -d'|' -f1 | xargs)

as_root=
obstacle=
if [ -z "$manager" ]; then
    obstacle="No apt-get, dnf, pacman or zypper is here. Install these, or their like: $names"
elif [ "$(id -u)" != 0 ]; then
    as_root="sudo -n"
    sudo -n true 2>/dev/null || obstacle="Installing takes root. To get the rest: sudo ${install% -o *} $names"
fi

if [ -z "$obstacle" ]; then
    echo "Installing system packages with $manager: $names"
    log=$(mktemp) || exit 0
    trap 'rm -f "$log"' EXIT
    trap 'exit 130' INT TERM
    [ "$manager" != apt-get ] || $as_root apt-get update </dev/null >>"$log" 2>&1
fi

# One at a time, so that a package which this distribution lacks does not keep the others out.
echo "$wanted" | while read -r sign package purpose; do
    present "$sign" && continue
    [ -z "$obstacle" ] && install_one "$package" && continue
    echo "Left out ${package%%|*}, which is for $purpose."
done
[ -z "$obstacle" ] || echo "$obstacle"
