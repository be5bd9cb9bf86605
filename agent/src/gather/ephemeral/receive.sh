#!/bin/sh
# Receives the whydns binary on standard input, and runs it with this script's arguments.
# Nothing is sent until the last file is confirmed, because head may read ahead.
set -eu
cd /whydns
# Whatever is printed before the command has attached is lost, so this waits for its first line.
read -r _
for tool in head chmod; do
    command -v "$tool" >/dev/null || { echo "the image has no $tool" >&2; exit 1; }
done
if command -v gzip >/dev/null; then
    unpack() { head -c "$1" | gzip -dc; }
    echo gzip
else
    unpack() { head -c "$1"; }
    echo plain
fi
while read -r size name || exit; [ "$size" != run ]; do
    unpack "$size" >"$name"
    chmod 700 "$name"
    echo stored
done
# A binary that is not static has come with its loader and its libraries.
if [ -e loader ]; then
    exec ./loader --library-path /whydns ./whydns "$@"
fi
exec ./whydns "$@"
