//! Gives the shared library its soname.

/// Rises only when a program built against an older `xce.h` would break.
const ABI_VERSION: u32 = 0;

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libxceclient.so.{ABI_VERSION}");
    println!("cargo::rerun-if-changed=build.rs");
}
