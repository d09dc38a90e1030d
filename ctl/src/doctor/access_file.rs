//! Checking the access file and its certificate.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::identity::Role;
use xce_protocol::net::{AccessFile, Validity, tls};

use super::findings::Findings;
use super::findings::Level::{Error, Warning};

pub const NEW_FILE: &str = "run `xcectl login` on one of the cluster's hosts, or ask its administrator for a new access file";
const NOTICE: Duration = Duration::from_secs(14 * 86_400);

pub fn check(
    given: Option<&Path>,
    findings: &mut Findings,
) -> Option<(AccessFile, Arc<tls::ClientConfig>)> {
    let mut unusable = |check, cause| findings.add(Error, check, cause, NEW_FILE);
    let path = AccessFile::locate(given).map_err(|cause| unusable("access", cause)).ok()?;
    let access = AccessFile::read(&path).map_err(|cause| unusable("access", cause)).ok()?;
    let parts = tls::client_config(&access).and_then(|tls| Ok((tls, access.credential()?)));
    let (tls, credential) = parts.map_err(|cause| unusable("certificate", cause)).ok()?;

    let (shown, found) = (path.display(), path.metadata().ok());
    // The access file that jobs share is meant to be readable by all, since it is useless without a
    // job's token.
    if credential.identity.role != Role::Job
        && found.as_ref().is_some_and(|it| it.mode() & 0o077 != 0)
    {
        let text = format!("others can use {shown}, and so act as {}", credential.identity);
        let remedy = format!(
            "chmod 600 {shown}; if it has been copied, `xcectl access revoke {}`",
            credential.id
        );
        findings.add(Warning, "access", text, remedy);
    }
    findings.ok_unless_reported("access", &shown);

    let (now, is_own) =
        (Timestamp::now(), found.is_some_and(|it| it.uid() == rustix::process::geteuid().as_raw()));
    let day = |time: Timestamp| format!("{:.0}", time.to_jiff());
    match credential.life {
        Validity::Endless => findings.ok("certificate", format!("{credential} does not expire")),
        // The controllers are still asked, as it may be this machine's clock that is wrong.
        Validity::Fixed(end) | Validity::Renewed(end) if end <= now => {
            findings.add(Error, "certificate", credential.expiry_notice(), NEW_FILE);
        }
        Validity::Fixed(end) if end < now + NOTICE => {
            findings.add(Warning, "certificate", format!("{credential} expires on {}", day(end)), NEW_FILE);
        }
        Validity::Renewed(end) if !is_own || end < now + NOTICE => findings.add(
            Warning,
            "certificate",
            format!("{credential} expires on {}, unless it is renewed", day(end)),
            format!("use it before then as the owner of {shown}, who must be able to write to its folder"),
        ),
        Validity::Fixed(end) => findings.ok("certificate", format!("{credential} lasts until {}", day(end))),
        Validity::Renewed(end) => {
            findings.ok("certificate", format!("{credential} lasts until {}, and renews itself", day(end)));
        }
    }
    Some((access, tls))
}
