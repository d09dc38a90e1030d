//! The committed header must be what the source generates.

use std::path::Path;

const REWRITE: &str = "XCE_BLESS";

#[test]
fn the_committed_header_is_current() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(package.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let mut generated = Vec::new();
    builder.with_src(package.join("src/capi/mod.rs")).generate().unwrap().write(&mut generated);

    let header = package.join("../include/xce.h");
    if std::env::var_os(REWRITE).is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    let is_current = std::fs::read(&header).unwrap() == generated;
    assert!(is_current, "include/xce.h is out of date; run this test with {REWRITE}=1");
}
