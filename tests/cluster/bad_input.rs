//! What the controller does with peers that are foreign, broken, or out of their role.

use std::io::{Read, Write};
use std::net::TcpStream;

use xce_model::fault::FaultKind;
use xce_model::limits::{FRAME_BYTES, SCRIPT_BYTES};
use xce_protocol::codec::{self, level::LEVEL};
use xce_protocol::message::{Answer, Hello, Opcode, Query, Reply, Request, VERSION};
use xce_protocol::net::{AccessFile, LinkError};

use crate::harness::{Cluster, Ran, RawLink, assert_has, until};

fn admin(cluster: &Cluster) -> AccessFile {
    AccessFile::read(&cluster.admin_access()).unwrap()
}

#[track_caller]
fn assert_fault(answer: Result<Answer, LinkError>, kind: FaultKind, text: &str) {
    let fault = answer.unwrap().unwrap_err();
    assert_eq!(fault.kind, kind, "{fault}");
    assert_has(&fault.text, text);
}

#[track_caller]
fn assert_usable(link: &mut RawLink) {
    assert!(matches!(link.call(&Request::Get(Query::Queues)), Ok(Reply::Queues(_))));
}

#[test]
fn a_foreign_certificate_is_refused_in_both_directions() {
    let (cluster, other) = (Cluster::without_workers(""), Cluster::without_workers(""));
    let (ours, theirs) = (admin(&cluster), admin(&other));
    let foreign_client = AccessFile {
        certificate: theirs.certificate.clone(),
        key: theirs.key.clone(),
        ..ours.clone()
    };
    let foreign_ca = AccessFile { controllers: ours.controllers, ..theirs };
    for access in [foreign_client, foreign_ca] {
        access.write(&cluster.path("foreign.access")).unwrap();
        assert_has(&cluster.fails("--access foreign.access submit -- true"), "another cluster");
        let worker = Ran::of(cluster.command("xce-worker").args(["--access", "foreign.access"]));
        assert_has(&worker.failed(), "another cluster");
    }
    assert!(cluster.rows("jobs").is_empty());
}

#[test]
fn only_an_administrator_runs_the_cluster_and_only_an_owner_a_job() {
    let cluster = Cluster::with_cpus(1, "");
    let (ann, bob) = (cluster.as_user("ann"), cluster.as_user("bob"));
    for command in [
        "shutdown",
        "access issue --role worker -o x",
        "host close local",
        "queue close normal",
        "reload",
        "backup all.backup",
        "controller add c2 127.0.0.1:1 -o x",
    ] {
        assert_has(&cluster.fails(&format!("{ann} {command}")), "only an administrator");
    }
    let id = cluster.submit(&format!("{ann} --hold --env SECRET=hunter2"), "echo private words");
    for verb in ["cancel", "release", "logs"] {
        assert_has(&cluster.fails(&format!("{bob} {verb} {id}")), "belongs to ann");
    }
    assert!(!cluster.ok(&format!("{bob} show {id} --json")).contains("private words"));
    let own = cluster.ok(&format!("{ann} show {id} --json"));
    assert!(own.contains("private words") && !own.contains("hunter2"));
    cluster.ok(&format!("cancel {id}"));
}

#[test]
fn a_named_worker_file_serves_only_that_host() {
    let cluster = Cluster::without_workers("");
    cluster.ok("access issue --role worker --name n1 -o n1.access");
    let worker =
        Ran::of(cluster.command("xce-worker").args(["--access", "n1.access", "--name", "n2"]));
    assert_has(&worker.failed(), "serves only the host n1");
}

#[test]
fn an_unknown_opcode_or_a_bad_body_gets_an_error_and_the_connection_stays() {
    let cluster = Cluster::without_workers("");
    let mut link = RawLink::greeted(&cluster.admin_access());
    link.send_frame(2, VERSION, 999, b"??");
    assert_fault(link.answer(), FaultKind::Unsupported, "opcode 999 is unknown");
    let forged_length = [0, 0, 0, 253, 255, 255, 255, 255, 255, 255, 255, 127];
    link.send_frame(12, VERSION, Opcode::JobSub as u16, &forged_length);
    assert_fault(link.answer(), FaultKind::Invalid, "cannot decode jobsub");
    assert_usable(&mut link);
}

#[test]
fn an_oversized_frame_is_refused_from_its_header() {
    let cluster = Cluster::without_workers("");
    let mut link = RawLink::greeted(&cluster.admin_access());
    link.send_frame(FRAME_BYTES as u32 + 1, VERSION, Opcode::JobSub as u16, b"");
    assert_fault(link.answer(), FaultKind::Invalid, "larger than the limit of 16M");
    assert!(link.answer().is_err());
    assert_usable(&mut RawLink::greeted(&cluster.admin_access()));
}

#[test]
fn a_truncated_frame_is_dropped_and_what_came_before_it_counts() {
    let cluster = Cluster::without_workers("");
    let id = cluster.submit("", "true");
    let mut link = RawLink::greeted(&cluster.admin_access());
    link.send_frame(100, VERSION, Opcode::Shutdown as u16, b"half");
    drop(link);
    until("it is logged", || {
        cluster.controller().log().contains("closed in the middle of a frame")
    });
    assert_eq!(cluster.job(id)["state"], "pending");
}

#[test]
fn a_peer_that_never_finishes_its_handshake_is_dropped_and_delays_nobody() {
    let cluster = Cluster::with_cpus(1, "");
    let address = admin(&cluster).resolve().unwrap()[0];
    let greetings: [&[u8]; 3] = [b"", b"\x16\x03\x01\x02\x00\x01", b"GET / HTTP/1.1\r\n\r\n"];
    let peers = greetings.map(|greeting| {
        let mut peer = TcpStream::connect(address).unwrap();
        peer.write_all(greeting).unwrap();
        peer
    });
    cluster.done(cluster.submit("", "true"));
    for mut peer in peers {
        peer.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
        let end = peer.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    assert_has(&cluster.controller().log(), "did not finish its handshake");
}

#[test]
fn a_client_of_a_later_level_works() {
    let cluster = Cluster::without_workers("");
    let mut link = RawLink::dial(&admin(&cluster));
    let body = codec::encode(&Hello { level: LEVEL + 7, token: None });
    link.send_frame(body.len() as u32, VERSION, Opcode::Hello as u16, &body);
    assert!(matches!(link.answer(), Ok(Ok(Reply::Hello(_)))));
    assert_usable(&mut link);
}

#[test]
fn a_client_of_another_protocol_version_is_told_both_versions() {
    let cluster = Cluster::without_workers("");
    for (version, remedy) in
        [(1, "install the controller's release"), (9, "upgrade the controller")]
    {
        let mut link = RawLink::dial(&admin(&cluster));
        link.send_frame(3, version, Opcode::Hello as u16, &[1, 1, 0]);
        let versions = format!("version {version}, and the controller speaks version {VERSION}");
        assert_fault(link.answer(), FaultKind::Unsupported, &format!("{versions}; {remedy}"));
    }
}

#[test]
fn input_at_a_limit_runs_and_input_past_it_is_refused() {
    let cluster = Cluster::with_cpus(1, "");
    let script = |bytes: usize| format!("echo ran\nexit\n{}", "#".repeat(bytes - 14));
    cluster.write("largest.sh", script(SCRIPT_BYTES));
    let id = cluster.ok("submit --wait largest.sh");
    assert_eq!(cluster.ok(&format!("logs {id}")), "ran\n");
    cluster.write("larger.sh", script(SCRIPT_BYTES + 1));
    assert_has(&cluster.fails("submit larger.sh"), "larger than the limit of 4M");
    assert_has(&cluster.fails("submit /dev/zero"), "/dev/zero");

    let variables = (0..15).map(|number| (format!("V{number}"), "x".repeat(100_000)));
    assert_eq!(
        Ran::of(cluster.xcectl("run -- sh -c 'echo ${#V14}'").envs(variables)).ok(),
        "100000\n"
    );

    let largest = cluster.submit("--hold --array 1-10000000", "true");
    assert_eq!(cluster.job(largest)["counts"]["held"], 10_000_000);
    assert_has(&cluster.fails("submit --array 0-10000000 -- true"), "at most 10000000 elements");
}
