# shellcheck shell=bash
# git-lfs, for the checkouts of old revisions that bisect makes.

apt_install git-lfs
