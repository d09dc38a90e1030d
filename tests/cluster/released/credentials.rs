//! Access files and bearer tokens. Those of round `a` are older than the snapshot, and those of
//! round `b` are in the log after it.

use serde_json::json;

use super::archive::Archive;
use crate::harness::{Api, assert_has, until};

const ROUNDS: [&str; 2] = ["a", "b"];

#[test]
fn access_files_keep_their_roles_and_revoked_ones_stay_revoked() {
    let archive = Archive::start("killed");
    for round in ROUNDS {
        let access = |name: &str| format!("--access credentials/{round}/{name}.access");
        for (name, user) in [("user", "nobody"), ("expiring", "nobody"), ("admin", "daemon")] {
            let job = archive.submit(&format!("--hold {}", access(name)), "true");
            assert_eq!(archive.job(job)["user"], user);
        }
        archive.ok(&format!("{} queue open shut", access("admin")));
        assert_has(
            &archive.fails(&format!("{} queue close shut", access("user"))),
            "administrator",
        );

        let host = format!("bound-{round}");
        let own = format!("--name {host} --state-dir {host}.state --cpus 1");
        let _worker = archive.daemon("xce-worker", &format!("{} {own}", access("worker")));
        assert_eq!(archive.wait_for_host(&host, "ok")["only_user"], "nobody");

        let scheduler = archive.daemon("xce-scheduler", &access("scheduler"));
        until("the scheduler is in charge", || archive.json("cluster")["scheduler"].is_string());
        drop(scheduler);
        until("the scheduler has left", || archive.json("cluster")["scheduler"].is_null());

        for name in ["revoked-file", "revoked-user"] {
            assert_has(&archive.fails(&format!("{} jobs", access(name))), "was revoked");
        }
        let own = format!("--name gone-{round} --state-dir gone.state");
        let mut worker = archive.daemon("xce-worker", &format!("{} {own}", access("revoked-host")));
        worker.wait_for_log("was revoked");
    }
}

#[test]
fn tokens_keep_their_rights_and_revoked_ones_stay_revoked() {
    let archive = Archive::start("killed");
    let arguments = "--access credentials/a/apiserver.access --listen 127.0.0.1:7470";
    let mut server = archive.daemon("xce-apiserver", arguments);
    server.wait_for_log("ready on");
    let of_root = &archive.jobs_named("held-plain")[0]["id"];
    for round in ROUNDS {
        let api = |name: &str| Api {
            cluster: &archive,
            url: "http://127.0.0.1:7470".into(),
            token: archive.read(&format!("credentials/{round}/{name}.token")),
        };
        let path = format!("/v1/jobs/{of_root}");
        assert_eq!(api("user").get(&path)["command"], json!(null));
        assert_eq!(api("admin").get(&path)["command"][0], "sh");
        for name in ["revoked-id", "revoked-user"] {
            let response = api(name).request(&path, &[]);
            assert_eq!(response.status, 401, "{response:#?}");
            assert_has(&response.body, "revoked");
        }
    }
}
