//! Frames to damage, and frames that ask for as much memory as a frame can.

use xce_model::fault::FaultKind;
use xce_model::gpu::Gpu;
use xce_model::host::Offer;
use xce_model::job::{Ending, Environment, JobSpec, Outcome, parse_option};
use xce_model::limits::FRAME_BYTES;
use xce_model::{AttemptId, IndexSet, JobId, Timestamp};
use xce_protocol::codec;
use xce_protocol::codec::level::LEVEL;
use xce_protocol::message::{
    Action, Hello, JobControl, JobSub, JobVerb, NewStep, Opcode, Order, Query, Reply, Report,
    Request, RequestKey, RunTasks, StepShape, UpdateRequest, VERSION,
};
use xce_protocol::net::Outgoing;

pub fn samples() -> Vec<Vec<u8>> {
    let key = RequestKey { session: 7, sequence: 2, oldest_open: 1 };
    let attempt = AttemptId { job: JobId(3), index: 4, number: 1, member: 0 };
    let mut spec = JobSpec::command(["echo", "one"]).unwrap();
    for (name, value) in [
        ("cwd", "/"),
        ("array", "1-9:2%3"),
        ("tasks", "2:4"),
        ("mem-per-node", "4G"),
        ("time", "1h"),
        ("after-ok", "1,2_3"),
        ("resource", "licence=2"),
    ] {
        spec.options.set(parse_option(name, Some(value.as_bytes())).unwrap());
    }
    let (verb, jobs) = (JobVerb::Update(spec.options.clone()), vec![attempt.job.into()]);
    let shape = StepShape { tasks: Some(2), hosts: vec!["a".into()], ..StepShape::default() };
    let environment = Environment::default();
    let requests = [
        Request::Hello(Hello::new(None)),
        Request::JobSub(JobSub { key, environment, jobs: vec![spec], dry_run: false }),
        Request::JobControl(JobControl { key, verb, jobs, only_states: Vec::new() }),
        Request::Get(Query::Results { job: attempt.job.into(), after: Some(5) }),
        Request::RunTasks(RunTasks::Reserve(NewStep {
            name: "step".into(),
            job: attempt.job.into(),
            key: 9,
            shape,
        })),
        Request::Update(UpdateRequest::Offer(Offer {
            cpus: 4,
            gpus: vec![Gpu::named("0")],
            ..Offer::default()
        })),
        Request::Notify(vec![
            Report::Returned { job: attempt.job, indexes: IndexSet::from([1, 2, 70_000]) },
            Report::Ended { attempt, outcome: Outcome::bare(Ending::Finished, Timestamp(8)) },
        ]),
    ];
    let order = Order::Act { attempts: vec![attempt], action: Action::Suspend };
    let others = [
        Outgoing::answer(1, &Ok(Reply::Done)),
        Outgoing::answer(1, &Err(FaultKind::Denied.because("no"))),
        Outgoing::order_for(LEVEL, &order).unwrap(),
    ];
    let frames = requests.iter().map(|request| Outgoing::request(1, request).unwrap());
    frames.chain(others).map(|frame| frame.as_bytes().to_vec()).collect()
}

/// Each list claims four billion items, and the frame is full of the shortest items there are.
pub fn with_endless_lists() -> Vec<Vec<u8>> {
    let list = |item: u8| [codec::encode(&u32::MAX), vec![item; FRAME_BYTES - 100]].concat();
    let field = |tag: u8, value: Vec<u8>| [vec![tag], codec::encode(&value.len()), value].concat();
    let a_flag = 12;
    let bodies = [
        (Opcode::JobSub, field(3, list(0))),
        (Opcode::JobSub, field(3, [vec![1], field(3, list(a_flag))].concat())),
        (Opcode::JobControl, field(3, list(0))),
        (Opcode::Update, [vec![0], field(4, list(0))].concat()),
        (Opcode::Notify, list(0)),
    ];
    let frame = |(opcode, body): (Opcode, Vec<u8>)| {
        let header = [&[0; 4], &VERSION.to_le_bytes()[..], &(opcode as u16).to_le_bytes(), &[1; 4]];
        [header.concat(), body].concat()
    };
    bodies.map(frame).into()
}
