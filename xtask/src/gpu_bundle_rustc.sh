#!/bin/sh
# Wraps rustc, so that the bundle's programs hold no path of the machine that built them.
# Cargo compiles the workspace's own crates in its root, and run.py starts them in the bundle's,
# where their data has the same relative path.
case ${CARGO_MANIFEST_DIR-} in
"") exec "$@" ;;
"$BUNDLE_ROOT"/*) export CARGO_MANIFEST_DIR="${CARGO_MANIFEST_DIR#"$BUNDLE_ROOT"/}" ;;
*) set -- "$@" --remap-path-prefix "$CARGO_MANIFEST_DIR=$CARGO_PKG_NAME" ;;
esac
exec "$@" --remap-path-prefix "$BUNDLE_ROOT=." --remap-path-prefix "$BUNDLE_SYSROOT=rust"
