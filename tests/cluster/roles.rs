//! What each role may send, and what a worker may say of others' work.

use std::path::Path;

use xce_model::fault::FaultKind;
use xce_model::host::Offer;
use xce_model::job::{Ending, Exit, Outcome};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_protocol::message::{
    Answer, Hello, Incarnation, Join, Opcode, Reply, Report, Request, VERSION, WorkerJoin,
};
use xce_protocol::net::AccessFile;

use crate::harness::{Cluster, RawLink, assert_has, gate};

const COMMON: &str = "hello nop get clusterconf withdraw status";
const OWN: [(&str, &str); 6] = [
    (
        "client",
        "backup controllercontrol jobsub resubmit update jobcontrol queuecontrol hostcontrol shutdown output input access runtasks",
    ),
    ("job", "jobsub resubmit update jobcontrol output input runtasks"),
    ("worker", "join update notify relay access refuse lease rest"),
    ("scheduler", "join jobdispatch setpreason clrpreason"),
    (
        "apiserver",
        "join jobsub resubmit update jobcontrol queuecontrol hostcontrol output controllercontrol forward",
    ),
    ("controller", "join raft backup"),
];

fn link_of(cluster: &Cluster, role: &str) -> RawLink {
    if role != "job" {
        let name = cluster.json("cluster")["leader"].clone();
        cluster.ok(&format!("access issue --role {role} --name {name} -o {role}.access"));
        return RawLink::greeted(&cluster.path(format!("{role}.access")));
    }
    cluster.submit("", &format!("printenv XCE_ACCESS XCE_JOB_TOKEN > own; {}", gate("go")));
    let own = cluster.wait_for_lines("own", 2);
    let mut link = RawLink::dial(&AccessFile::read(Path::new(&own[0])).unwrap());
    let greeting = link.call(&Request::Hello(Hello::new(own[1].parse().ok())));
    assert!(matches!(greeting, Ok(Reply::Hello(greeting)) if !greeting.admin));
    link
}

#[test]
fn each_role_may_send_only_its_own_opcodes() {
    let cluster = Cluster::with_cpus(1, "");
    for (role, own) in OWN {
        let mut link = link_of(&cluster, role);
        // A controller's Raft messages get no answer.
        for &opcode in Opcode::ALL.iter().filter(|&&o| (role, o) != ("controller", Opcode::Raft)) {
            // No opcode decodes this, so one that is allowed does nothing either.
            link.send_frame(1, VERSION, opcode as u16, &[255]);
            let denial = format!("the {role} role may not send {}", opcode.name());
            let answer = link.answer().unwrap();
            let denied = answer.is_err_and(|it| it.kind == FaultKind::Denied && it.text == denial);
            let allowed = COMMON.split(' ').chain(own.split(' ')).any(|name| name == opcode.name());
            assert_eq!(denied, !allowed, "{role} sending {opcode:?}");
        }
        assert!(link.call(&Request::ControllerStatus(())).is_ok());
    }
}

fn join(link: &mut RawLink, name: &str, only_user: Option<&str>) -> Answer {
    link.call(&Request::Join(Join::Worker(WorkerJoin {
        name: name.into(),
        session: 1,
        incarnation: Incarnation { folder: 1, boot: 1 },
        offer: Offer { cpus: 8, only_user: only_user.map(Into::into), ..Offer::default() },
        attempts: Vec::new(),
        draining: false,
        unhealthy: None,
        release: "1".into(),
        unadopted: Vec::new(),
        sequence: 0,
    })))
}

#[test]
fn a_worker_reports_only_on_its_own_attempts() {
    let cluster = Cluster::with_cpus(1, "heartbeat_interval = '1m'");
    let id = cluster.submit("", &format!("{}; exit 7", gate("go")));
    cluster.wait_for_state(id, "running");
    let attempt = AttemptId { job: JobId(id), index: 0, number: 1, member: 0 };
    let outcome =
        Outcome { exit: Some(Exit::Code(0)), ..Outcome::bare(Ending::Finished, Timestamp::now()) };
    let reports =
        Request::Notify(vec![Report::Suspended { attempt }, Report::Ended { attempt, outcome }]);

    cluster.ok("access issue --role worker -o other.access");
    let mut other = RawLink::greeted(&cluster.path("other.access"));
    assert_has(&other.call(&reports).unwrap_err().text, "has not joined");
    assert_eq!(join(&mut other, "local", None).unwrap_err().kind, FaultKind::Conflict);
    join(&mut other, "other", None).unwrap();
    assert_eq!(other.call(&reports), Ok(Reply::Done));
    assert_eq!(cluster.job(id)["state"], "running");
    cluster.touch("go");
    assert_eq!(cluster.ended(id)["exit_code"], 7);
}

#[test]
fn a_worker_bound_to_one_user_gets_no_other_users_job_or_host() {
    let cluster = Cluster::without_workers("heartbeat_interval = '1m'");
    drop(cluster.worker("shared", ""));
    cluster.wait_for_host("shared", "unavail");
    cluster.ok("access issue --role worker --user ann -o bound.access");
    let mut bound = RawLink::greeted(&cluster.path("bound.access"));
    assert_has(&join(&mut bound, "shared", None).unwrap_err().text, "is not ann's alone");
    assert_has(&join(&mut bound, "own", Some("bob")).unwrap_err().text, "for the jobs of ann");
    // It claims to serve everyone.
    join(&mut bound, "own", None).unwrap();

    let bob = cluster.as_user("bob");
    let theirs = ["", "--tasks 2", "--array 1-4"]
        .map(|shape| cluster.submit(&format!("{bob} {shape}"), "true"));
    cluster.wait_for_state(cluster.submit(&cluster.as_user("ann"), "true"), "running");
    for id in theirs {
        assert_eq!(cluster.job(id)["state"], "pending");
    }
}
