//! Checking what the controllers and the workers run on.

use std::collections::BTreeMap;

use xce_model::host::Platform;

use super::findings::Level::Warning;
use super::findings::{Findings, some_names};

/// The oldest releases that XCE supports.
const LEAST_KERNEL: &str = "5.10";
const LEAST_GLIBC: &str = "2.34";
const LEAST_SYSTEMD: &str = "247";

/// Checks the machines of one kind of daemon, each of which comes with its name.
pub fn check<'a>(
    daemon: &str,
    platforms: impl Iterator<Item = (&'a String, &'a Platform)>,
    findings: &mut Findings,
) {
    let mut troubles = BTreeMap::<_, Vec<_>>::new();
    for (name, Platform { kernel, glibc, systemd, remote_state }) in platforms {
        for (what, release, least) in [
            ("Linux", Some(kernel), LEAST_KERNEL),
            ("glibc", glibc.as_ref(), LEAST_GLIBC),
            ("systemd", systemd.as_ref(), LEAST_SYSTEMD),
        ] {
            if let Some(release) = release.filter(|release| is_older(release, least)) {
                let text = format!("{daemon} runs on {what} {release}");
                let remedy = format!("upgrade to {what} {least} or later");
                troubles.entry(("platform", text, remedy)).or_default().push(name);
            }
        }
        if let Some(kind) = remote_state {
            let text = format!("the state folder of {daemon} is on {kind}");
            let remedy = "name a folder on a local disk with state_dir, since the daemon stalls \
                          whenever the file server does";
            troubles.entry(("state", text, remedy.into())).or_default().push(name);
        }
    }
    for ((check, text, remedy), names) in troubles {
        findings.add(Warning, check, format!("{text}: {}", some_names(&names)), remedy);
    }
}

/// Records the checks that no daemon has failed.
pub fn conclude(findings: &mut Findings) {
    let least = format!("Linux {LEAST_KERNEL}, glibc {LEAST_GLIBC} and systemd {LEAST_SYSTEMD}");
    findings.ok_unless_reported("platform", format!("nothing is older than {least}"));
    findings.ok_unless_reported("state", "every state folder is on a local disk");
}

/// Compares releases such as `6.1.0-50-amd64` by their leading numbers.
fn is_older(release: &str, least: &str) -> bool {
    let numbers = |text: &str| -> Vec<u32> {
        text.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse().ok()).collect()
    };
    let found = numbers(release);
    !found.is_empty() && found < numbers(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_too_old_or_remote_is_reported() {
        let old = Platform {
            kernel: "5.4.0-216-generic".into(),
            glibc: Some("2.4".into()),
            systemd: Some("247".into()),
            remote_state: Some("NFS".into()),
        };
        let new = Platform { kernel: "5.10.0-35".into(), ..Platform::default() };
        let (names, mut findings) = (["a", "b", "c"].map(String::from), Findings::default());
        check("xced", names.iter().zip([&old, &new, &old]), &mut findings);
        let texts = Vec::from_iter(findings.0.iter().map(|finding| finding.text.as_str()));
        let expected = [
            "xced runs on Linux 5.4.0-216-generic: a, c",
            "xced runs on glibc 2.4: a, c",
            "the state folder of xced is on NFS: a, c",
        ];
        assert_eq!(texts, expected);
    }
}
