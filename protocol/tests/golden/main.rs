//! Pins the bytes of the wire protocol. bincode has no schema, so nothing else would notice two
//! fields or variants changing places. Neighbouring fields therefore have different values here.

mod answers;
mod api;
mod compare;
mod parallel;
mod requests;
mod trust;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use answers::{answers, orders};
use compare::{compare, line};
use requests::requests;
use xce_model::cluster::*;
use xce_model::host::*;
use xce_model::identity::CredentialId;
use xce_model::job::paths::Destination;
use xce_model::job::*;
use xce_model::schedule::*;
use xce_model::signal::Signal;
use xce_model::time::When;
use xce_model::units::{Gpus, Size, Span};
use xce_model::{AttemptId, IndexSet, JobId, JobRef, Timestamp};
use xce_model::{event::*, fault::*, identity::*};
use xce_protocol::codec;
use xce_protocol::message::*;
use xce_protocol::net::{HEADER_BYTES, Outgoing};

const JOB: JobId = JobId(12);
const ELEMENT: JobRef = JobRef { job: JOB, index: Some(3) };
const ATTEMPT: AttemptId = AttemptId { job: JOB, index: 3, number: 2, member: 5 };
const DEMAND: DemandId = DemandId { job: JOB, variant: 1 };
const KEY: RequestKey = RequestKey { session: 1 << 100, sequence: 9, oldest_open: 8 };
const TOKEN: Token = Token { job: JOB, secret: 77 };

fn s(text: &str) -> String {
    text.into()
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// One of each, through the parser.
fn options() -> Vec<JobOption> {
    let value = |syntax: &OptionSyntax| match syntax.value_name? {
        "N|MIN:MAX" => Some("2:3"),
        "N" | "F" | "IDS" | "SIG" => Some("2"),
        "SIZE" => Some("4G"),
        "LIB:SYMBOL" => Some("l:s"),
        "TIME" | "WHEN" => Some("90s"),
        "NAME=N" | "K=V" => Some("k=2"),
        "INDEXES" => Some("1-100,200%4"),
        _ => Some("text"),
    };
    let parsed =
        OPTIONS.iter().map(|syntax| syntax.parse(value(syntax).map(str::as_bytes)).unwrap());
    parsed
        .chain(step_options())
        .chain([JobOption::Attach(Attach::Pty(Terminal { rows: 24, columns: 80 }))])
        .collect()
}

fn step_options() -> [JobOption; 2] {
    let flow = FlowId { first: JOB, steps: 3 };
    let step = FlowStep { flow_name: "f".into(), after: vec![1], keep_going: true, flow };
    let product =
        |path| vec![FlowOutput { path: s(path), is_folder: true, is_intermediate: false }];
    let files = Files {
        cache: s("/c"),
        identity: [1; 32],
        definition: Definition { command: [2; 32], variables: [3; 32], image: [4; 32] },
        inputs: vec![s("i")],
        outputs: product("o"),
        reuse: Reuse::Forced,
        spent: product("s"),
        fed: 5,
    };
    [JobOption::FlowStep(step.into()), JobOption::Files(files.into())]
}

fn calls() -> Calls {
    let (ended_at, run_time, cpu_time) = (Timestamp(3), seconds(4), seconds(5));
    let call = Call { index: 1, code: 2, ended_at, run_time, cpu_time, result: "f".into() };
    Calls { result: "r".into(), followers: vec![call], successor: Some(6) }
}

fn spec() -> JobSpec {
    let options = [JobOption::Cpus(2)].into_iter().collect();
    JobSpec { command: Words::new(["a", "b"]).unwrap(), script: Some("true".into()), options }
}

fn environment() -> Environment {
    let limits = vec![ResourceLimit { resource: 7, soft: Some(1024) }];
    Environment { variables: Words::new(["A=1"]).unwrap(), umask: Some(0o22), limits }
}

fn offer() -> Offer {
    let resources = BTreeMap::from([(s("r"), 5)]);
    let cost = Cost { cpus: 1, mem: Size(2), gpus: Gpus(3), resources: resources.clone() };
    Offer {
        cpus: 8,
        mem: Size(9),
        disk: Size(10),
        gpus: vec![s("0")],
        labels: BTreeMap::from([(s("k"), s("v"))]),
        resources,
        types: BTreeMap::from([(s("t"), cost)]),
        types_only: true,
        only_user: Some(s("ann")),
        containment: Containment::Cgroup,
        leaves_at: Some(Timestamp(11)),
    }
}

fn outcome(ending: Ending) -> Outcome {
    let (exit, post_exec) = (Some(Exit::Code(7)), Some(Exit::Signal(Signal(9))));
    let (run_time, cpu_time) = (seconds(2), seconds(3));
    Outcome {
        ending,
        exit,
        ended_at: Timestamp(1),
        run_time,
        cpu_time,
        peak_mem: Size(4),
        post_exec,
        spooled: [5, 6],
        calls: Some(calls().into()),
    }
}

fn output() -> Output {
    Output { attempt: 2, stream: Stream::Stderr, offset: 5, bytes: "hi".into(), end: false }
}

#[test]
fn version_1_keeps_its_bytes() {
    let requests = [requests(), parallel::requests(), api::requests(), trust::requests()].concat();
    assert!(
        Opcode::ALL.iter().all(|&opcode| requests.iter().any(|request| request.opcode() == opcode))
    );
    let mut lines: Vec<_> =
        options().iter().map(|option| line(option, &codec::encode(option))).collect();
    for request in requests {
        let frame = Outgoing::request(7, &request).unwrap();
        lines.push(line(&request, frame.as_bytes()));
        assert_eq!(
            Request::decode(request.opcode(), &frame.as_bytes()[HEADER_BYTES..]),
            Ok(request)
        );
    }
    lines.extend(
        [answers(), parallel::answers(), api::answers(), trust::answers()]
            .concat()
            .iter()
            .map(|answer| line(answer, Outgoing::answer(7, answer).as_bytes())),
    );
    lines.extend(
        [orders(), parallel::orders()]
            .concat()
            .iter()
            .map(|order| line(order, Outgoing::order(order).unwrap().as_bytes())),
    );
    compare(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/wire-1.txt"), &lines);
}
