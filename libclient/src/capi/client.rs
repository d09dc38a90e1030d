//! Connecting and disconnecting.

use std::ffi::{OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use super::pointers::{CText, Out, required};
use super::status::{CResult, guard, guard_free, xce_status};
use crate::{Client, Settings};

/// A connection to a cluster. It has one thread of its own, which takes no signals. It reconnects
/// by itself, so calls ride out a controller's restart.
pub struct xce_client(Client);

pub(super) fn client_of(client: Option<&xce_client>) -> CResult<&Client> {
    required(client, "client").map(|client| &client.0)
}

/// Converts a timeout from C, where a negative number means none.
pub(super) fn milliseconds(timeout_ms: c_int) -> Option<Duration> {
    timeout_ms.try_into().ok().map(Duration::from_millis)
}

/// This library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn xce_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Connects to the cluster of an access file. NULL means $XCE_ACCESS, then ~/.config/xce/access,
/// then /etc/xce/access. Inside a job, that acts as the job's owner.
///
/// It fails at once if the only known controller does not answer. Later calls keep trying for 30
/// seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_connect(
    access_file: *const c_char,
    out: *mut *mut xce_client,
) -> xce_status {
    // SAFETY: the contracts are the same.
    unsafe { xce_connect_timeout(access_file, -1, out) }
}

/// Like xce_connect(), but this call and all later ones keep trying for `timeout_ms` while no
/// controller answers. -1 gives the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_connect_timeout(
    access_file: *const c_char,
    timeout_ms: c_int,
    out: *mut *mut xce_client,
) -> xce_status {
    // SAFETY: the header asks for valid pointers or NULL.
    let (path, out) = unsafe { (CText::new(access_file, "access_file"), Out::handle(out)) };
    guard(|| {
        let out = out.required("out")?;
        let access = path.optional_bytes().map(|path| OsStr::from_bytes(path).into());
        let client = Client::new(Settings {
            access,
            connect_timeout: milliseconds(timeout_ms),
            ..Settings::default()
        })?;
        client.greeting().wait()?;
        out.give(Some(xce_client(client)));
        Ok(())
    })
}

/// Frees the client, on which no call may be in progress. Jobs go on. The connection and its
/// thread end once any lists, outputs and event streams made from it are freed as well.
#[unsafe(no_mangle)]
pub extern "C" fn xce_disconnect(client: Option<Box<xce_client>>) {
    guard_free(client);
}
