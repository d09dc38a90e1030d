//! Revoking and renewing credentials, what each may vouch for, and the record of it all.

use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::process::Signal;
use xce_model::Timestamp;
use xce_model::fault::FaultKind;
use xce_model::identity::Bearer;
use xce_protocol::message::{Access, Answer, Forward, Query, Reply, Request};
use xce_protocol::net::{AccessFile, Credential};

use crate::harness::{Cluster, Group, Ran, RawLink, assert_has, free_address, gate, until};

fn credential(cluster: &Cluster, file: &str) -> Credential {
    AccessFile::read(&cluster.path(file)).unwrap().credential().unwrap()
}

#[track_caller]
fn assert_denied(answer: Answer, text: &str) {
    let fault = answer.unwrap_err();
    assert_eq!(fault.kind, FaultKind::Denied, "{fault}");
    assert_has(&fault.text, text);
}

#[test]
fn revoking_closes_live_connections_and_outlasts_a_crash() {
    let mut cluster = Cluster::without_workers("");
    let (ann, bob) = (cluster.as_user("ann"), cluster.as_user("bob"));
    cluster.ok("access issue --role client --name ann -o second.access");
    let id = cluster.submit(&ann, "true");
    let mut waiter = cluster.daemon("xcectl", &format!("{ann} wait {id}"));
    let mut idle = RawLink::greeted(&cluster.path("ann.access"));
    for theirs in ["ann.access", "--user ann", "--host n1"] {
        assert_has(
            &cluster.fails(&format!("{bob} access revoke {theirs}")),
            "only an administrator",
        );
    }

    cluster.ok("access revoke ann.access");
    let name = credential(&cluster, "ann.access");
    assert_denied(idle.answer().unwrap(), &format!("{name} was revoked on 20"));
    assert!(idle.answer().is_err() && !waiter.wait().success());
    assert_has(&waiter.log(), "was revoked");
    cluster.ok("--access second.access jobs");

    cluster.ok("access revoke --user ann");
    cluster.ok(&format!("access revoke {}", credential(&cluster, "bob.access").id));
    cluster.crash_and_restart();
    for file in ["ann", "second", "bob"] {
        assert_has(&cluster.fails(&format!("--access {file}.access jobs")), "was revoked");
    }
    cluster.ok(&format!("{} cancel {id}", cluster.as_user("ann")));
}

#[test]
fn a_revocation_holds_under_the_next_leader() {
    let mut group = Group::start("");
    let ann = group.as_user("ann");
    group.ok("access revoke --user ann");
    group.kill_leader();
    assert_has(&group.fails(&format!("{ann} jobs")), "was revoked");
}

#[test]
fn a_revoked_worker_is_cut_off_until_it_has_a_new_file() {
    let cluster = Cluster::without_workers("");
    let issue = "access issue --role worker --name n1 -o workers.access --force";
    cluster.ok(issue);
    let mut worker = cluster.worker("n1", "");
    let id = cluster.submit("", &gate("go"));
    cluster.wait_for_state(id, "running");
    cluster.ok("access revoke --host n1");
    cluster.wait_for_host("n1", "unavail");
    worker.wait_for_log("was revoked");
    cluster.ok(issue);
    cluster.touch("go");
    assert_eq!(cluster.done(id)["attempt"], 1);
}

#[test]
fn revoking_the_administrator_ends_their_jobs_credentials_and_replaces_their_file() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster
        .submit("--stdout out", &format!("xcectl jobs; echo > asked; {}; xcectl jobs", gate("go")));
    cluster.wait_for_lines("asked", 1);
    std::fs::copy(cluster.admin_access(), cluster.path("leaked.access")).unwrap();
    // The answer may lose the race with the closing of its connection.
    cluster.run(&format!("access revoke --user {}", xce_system::user_name()));
    assert_has(&cluster.fails("--access leaked.access jobs"), "was revoked");
    until("admin.access is new", || cluster.run("jobs").code == Some(0));
    cluster.touch("go");
    assert_eq!(cluster.ended(id)["exit_code"], 1);
    assert_has(&cluster.read("out"), "the credential of job 1 was revoked");
    cluster.ok("run -- xcectl jobs");
}

#[test]
fn a_token_ends_with_its_id_its_user_or_the_file_that_made_it() {
    let cluster = Cluster::without_workers("heartbeat_interval = '1m'");
    cluster.ok("access issue --role apiserver -o api.access");
    let mut api = RawLink::greeted(&cluster.path("api.access"));
    let id = cluster.submit("", "true");
    for which in ["ID", "ann.access", "--user ann"] {
        let token = cluster.json(&format!("{} access token", cluster.as_user("ann")));
        let bearer = Bearer(token["token"].as_str().unwrap().into());
        let get = |query| Request::Forward(Forward::new(bearer.clone(), &Request::Get(query)));
        api.send(&get(Query::Wait(xce_model::JobId(id).into())));
        assert!(api.call(&get(Query::Queues)).is_ok());
        cluster
            .ok(&format!("access revoke {}", which.replace("ID", token["id"].as_str().unwrap())));
        assert_denied(api.answer().unwrap(), "the token was revoked");
        assert_denied(api.call(&get(Query::Queues)), "the token was revoked");
    }
}

#[test]
fn certificates_renew_under_load_and_an_expired_one_is_named_with_its_date() {
    let settings = "heartbeat_interval = '100ms'\ninactive_heartbeat_count = 8\n[users]\ncredential_lifetime = '10s'";
    let mut cluster = Cluster::without_workers(settings);
    let _worker = cluster.worker("n1", "--cpus 2");
    cluster.ok("access issue --role client --name ann -o unused.access");
    cluster.ok("access issue --role worker --name n2 -o unused-worker.access");
    cluster.ok("access issue --role client --name ann --expires 10s -o fixed.access");
    let mut fixed = RawLink::greeted(&cluster.path("fixed.access"));
    cluster.ok("access issue --role client --name ann -o real.access");
    symlink("real.access", cluster.path("ann.access")).unwrap();
    let first = ["real.access", "workers.access"].map(|file| (file, credential(&cluster, file)));

    let mut ran = 0;
    while Timestamp::now() < first[0].1.life.end().unwrap() + std::time::Duration::from_secs(1) {
        cluster.submit("--array 1-10 --stdout none --no-requeue --wait", "echo >> ran");
        cluster.ok("--access ann.access jobs");
        ran += 10;
    }
    assert_eq!(cluster.lines("ran").len(), ran);
    for (file, before) in &first {
        let after = credential(&cluster, file);
        assert!(after.id == before.id && after.life.end() > before.life.end(), "{after:?}");
        assert_eq!(cluster.path(file).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert!(cluster.path("ann.access").is_symlink());

    let notice = |file| {
        let expired = credential(&cluster, file);
        format!("{expired} expired on {:.0}", expired.life.end().unwrap().to_jiff())
    };
    assert_has(&notice("unused.access"), "for the user ann expired on 20");
    assert_has(&cluster.fails("--access unused.access jobs"), &notice("unused.access"));
    assert_has(&cluster.run("--access unused.access doctor").stdout, &notice("unused.access"));
    assert_denied(fixed.answer().unwrap(), &notice("fixed.access"));
    let late = Ran::of(cluster.command("xce-worker").args(["--access", "unused-worker.access"]));
    assert_has(&late.failed(), &notice("unused-worker.access"));

    // The worker's first certificate is over by now.
    cluster.crash_and_restart();
    cluster.done(cluster.submit("", "true"));
}

#[test]
fn an_access_file_learns_of_controllers_that_were_added_later() {
    let mut group = Group::start("");
    let ann = group.as_user("ann");
    let _worker = group.worker("n1", "");
    let address = free_address();
    group.ok(&format!("controller add c4 {address} -o state/c4.access"));
    group.launch("c4");
    group.ok(&format!("{ann} jobs"));
    assert_has(&group.read("ann.access"), &address);
    until("the worker's file has it", || group.read("workers.access").contains(&address));
}

#[test]
fn an_existing_file_is_replaced_only_when_that_is_asked_for() {
    let cluster = Cluster::without_workers("");
    cluster.write("precious", "words");
    for command in ["access issue --role worker", "controller add c2 127.0.0.1:1"] {
        assert_has(&cluster.fails(&format!("{command} -o precious")), "precious exists; --force");
    }
    assert_eq!(
        (cluster.read("precious"), cluster.ok("events --admin")),
        ("words".into(), "".into())
    );
    cluster.ok("access issue --role worker -o precious --force");
    credential(&cluster, "precious");
}

#[test]
fn only_a_marked_worker_vouches_and_a_bound_one_only_for_its_user() {
    let cluster = Cluster::without_workers("");
    cluster.ok("access issue --role client --name boss --admin -o boss.access");
    let vouch = |options: &str, user: &str| {
        cluster.ok(&format!("access issue --role {options} -o voucher.access --force"));
        let login = Request::Access(Access::Login { user: user.into() });
        RawLink::greeted(&cluster.path("voucher.access")).call(&login)
    };
    for unmarked in ["worker", "worker --user ann", "client --name ann", "client --name x --admin"]
    {
        assert_denied(vouch(unmarked, "ann"), "may not vouch");
    }
    assert_denied(vouch("worker --login --user bob", "ann"), "bound to bob");
    for privileged in ["root", "0", "boss", &xce_system::user_name()] {
        assert_denied(vouch("worker --login", privileged), "no host may vouch");
    }
    let Ok(Reply::AccessFile(text)) = vouch("worker --login --user ann", "ann") else { panic!() };
    cluster.write("ann.access", text);
    assert_eq!(cluster.job(cluster.submit("--access ann.access", "true"))["user"], "ann");

    cluster.ok("access issue --role worker -o plain.access");
    cluster.write("worker.conf", "access = 'plain.access'\nlogin_socket = 'login.sock'");
    assert_has(
        &Ran::of(cluster.command("xce-worker").args(["-c", "worker.conf"])).failed(),
        "--login",
    );
}

#[test]
fn administrative_actions_are_recorded_with_who_did_them_and_no_secret_reaches_a_log() {
    let mut cluster = Cluster::with_cpus(1, "[[resource]]\nname = 'matlab'\ncount = 1");
    cluster.ok("access issue --role client --name boss --admin -o boss.access");
    let theirs = cluster.submit(&format!("{} --hold", cluster.as_user("ann")), "true");
    let own = cluster.submit("--env SECRET=hunter2", "echo $XCE_JOB_TOKEN > token; exit 1");
    cluster.ended(own);
    cluster.ended(cluster.submit("--env SECRET=hunter2 --cwd /no/such", "true"));
    let bearer = cluster.ok("access token");
    cluster.fails("--access boss.access queue close no-such-queue");
    let deeds = [
        ("queue close normal", "closed the queue normal"),
        ("host close local", "closed the host local"),
        ("resource set matlab 3", "set the resource matlab to 3"),
        ("reload", "reloaded the settings"),
        (&format!("cancel {theirs}"), "cancelled 1 job(s) of other users: 1"),
        ("access issue --role worker --name n1 -o n1.access", "for the worker n1"),
        ("access token --name ann", "for the user ann"),
        ("access revoke --user ann", "revoked every credential of the user ann"),
        ("backup all.backup", "took a backup"),
        ("shutdown", "shut the cluster down"),
    ];
    deeds
        .iter()
        .for_each(|(command, _)| drop(cluster.ok(&format!("--access boss.access {command}"))));
    let log = cluster.stop_controller(Signal::TERM) + &cluster.read("state/worker.log");
    cluster.start_controller();

    let events = cluster.ok("events --admin --json");
    let recorded: Vec<_> =
        events.lines().filter(|line| line.contains(r#""user":"boss""#)).collect();
    assert_eq!(recorded.len(), deeds.len(), "{events}");
    for (line, (_, action)) in recorded.iter().zip(deeds) {
        assert_has(line, action);
        assert_has(&log, action);
    }
    let keys = ["state/controller.access", "state/admin.access", "boss.access", "n1.access"];
    let keys = keys.map(|file| AccessFile::read(&cluster.path(file)).unwrap());
    let keys = keys.iter().flat_map(|file| file.ca_key.iter().chain([&file.key]));
    let secrets = keys.map(|pem| pem.lines().nth(2).unwrap().to_owned());
    for secret in secrets.chain(["hunter2".into(), bearer, cluster.read("token")]) {
        assert!(!log.contains(secret.trim()) && !events.contains(secret.trim()), "{secret}");
    }
}

#[test]
fn revoking_a_credential_ends_all_that_descends_from_it_unless_that_is_kept() {
    let cluster = Cluster::without_workers("heartbeat_interval = '1m'");
    cluster.ok("access issue --role apiserver -o api.access");
    for (options, survives) in
        [("boss.access", false), ("--user boss", false), ("--keep-issued --user boss", true)]
    {
        cluster.ok("access issue --role client --name boss --admin -o boss.access --force");
        cluster.ok("--access boss.access access issue --role worker --login -o w.access --force");
        let login = Request::Access(Access::Login { user: "ann".into() });
        let Ok(Reply::AccessFile(text)) = RawLink::greeted(&cluster.path("w.access")).call(&login)
        else {
            panic!("the login was refused")
        };
        let _ = std::fs::remove_file(cluster.path("ann.access"));
        xce_system::write_atomically(&cluster.path("ann.access"), 0o600, text.as_bytes()).unwrap();
        let token = Bearer(cluster.ok("--access ann.access access token").trim().into());

        cluster.ok(&format!("access revoke {options}"));
        assert_eq!(cluster.run("--access ann.access jobs").code == Some(0), survives, "{options}");
        let forward = Request::Forward(Forward::new(token, &Request::Get(Query::Queues)));
        let answer = RawLink::greeted(&cluster.path("api.access")).call(&forward);
        assert_eq!(answer.is_ok(), survives, "{options}: {answer:?}");
    }
    cluster.ok("access issue --role client --name old --admin -o old.access");
    cluster.ok("--access old.access access issue --role client --name new --admin -o new.access");
    assert_has(&cluster.fails("--access new.access access revoke old.access"), "--keep-issued");
}

#[test]
fn a_jobs_credential_ends_with_the_one_that_submitted_it() {
    for (options, survives) in [("", false), ("--keep-issued", true)] {
        let cluster = Cluster::with_cpus(2, "");
        let submit = format!(
            "echo >> ready; {}; xcectl submit --hold -- true 2>> log; echo $? >> codes",
            crate::harness::gate("go")
        );
        cluster.write("child", &submit);
        cluster.submit("", &format!("xcectl submit -- sh child; {submit}"));
        cluster.wait_for_lines("ready", 2);
        cluster.ok(&format!("access revoke {options} state/admin.access"));
        cluster.touch("go");
        let accepted = cluster.wait_for_lines("codes", 2).into_iter().map(|code| code == "0");
        assert_eq!(Vec::from_iter(accepted), [survives; 2], "{}", cluster.read("log"));
    }
}
