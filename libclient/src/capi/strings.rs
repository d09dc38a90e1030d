//! Strings that are handed to C.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::OnceLock;

use xce_model::json::{self, ToJson};

/// Copies the bytes up to the first NUL, which is all that C would see.
pub(super) fn c_string(bytes: impl AsRef<[u8]>) -> CString {
    CString::new(bytes.as_ref().split(|&byte| byte == 0).next().unwrap_or_default())
        .unwrap_or_default()
}

pub(super) fn c_pointer(text: Option<&CString>) -> *const c_char {
    text.map_or(ptr::null(), |text| text.as_ptr())
}

/// A handle's JSON, made when it is first asked for.
#[derive(Default)]
pub(super) struct LazyJson(OnceLock<CString>);

impl LazyJson {
    pub fn of(&self, value: &impl ToJson) -> &CString {
        self.0.get_or_init(|| c_string(json::compact(value)))
    }
}
