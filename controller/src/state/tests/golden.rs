//! Pins the bytes of log records, and of the snapshot and the history rows that they lead to.

#[path = "../../../../protocol/tests/golden/compare.rs"]
mod compare;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use compare::{compare, line};
use xce_model::cluster::{Candidate, ClusterConf, QueueConf, ResourceConf};
use xce_model::host::Offer;
use xce_model::job::{Ending, Exit, JobSpec, JobState, Outcome, parse_option};
use xce_model::provision::{Backend, ProvisionerConf};
use xce_model::schedule::{Decision, DemandId};
use xce_model::time::When;
use xce_model::users::Revocation;
use xce_model::{AttemptId, JobId, JobRef, Timestamp};
use xce_protocol::message::{
    HostControl, HostVerb, Incarnation, JobVerb, NewStep, QueueControl, QueueVerb, Report,
    RequestKey, Resize, StepId, StepShape, WorkerJoin,
};

use super::world::tokens;
use crate::state::{
    Actor, Archived, Command, Connection, Control, Deed, Digest, MemberChange, Profile,
    ProvisionChange, Recalled, Record, Remains, Results, State, Status, Stored, Submit, Supply,
    TrustChange,
};
use crate::store::{Position, seal, unseal};

/// The id of the elastic job.
const PARALLEL: u64 = 4;

fn submit(sequence: u64, options: &[(&str, &str)]) -> Command {
    let mut spec = JobSpec::command(["job"]).unwrap();
    spec.options.extend(
        options.iter().map(|(name, value)| parse_option(name, Some(value.as_bytes())).unwrap()),
    );
    let remains = Remains { user: "bob".into(), results: Results::new(None, Status::Done) };
    Command::Submit(Submit {
        user: "ann".into(),
        key: RequestKey { session: 9, sequence, oldest_open: 1 },
        environment_id: Digest([7; 16]),
        environment: Arc::default(),
        jobs: vec![Arc::new(spec)],
        recalled: Recalled {
            jobs: BTreeMap::from([(JobId(0), Some(remains))]),
            ..Recalled::default()
        },
        placements: Vec::new(),
        unamended: BTreeMap::from([(3, Digest([8; 16]))]),
    })
}

fn control(verb: JobVerb, job: JobRef) -> Command {
    let (actor, only_states) = (Actor { user: "ann".into(), admin: true }, JobState::ALL.into());
    Command::Control(Control {
        actor,
        key: None,
        verb,
        jobs: vec![job],
        only_states,
        recalled: Recalled::default(),
    })
}

/// One of each kind, in an order that leaves something in every part of the state.
fn commands() -> Vec<Command> {
    let resources = vec![ResourceConf { name: "r".into(), count: 2, host_group: None }];
    let provisioner = ProvisionerConf {
        name: "p".into(),
        users: Vec::new(),
        max_workers: 3,
        max_workers_per_user: 2,
        offer: Offer::default(),
        time: None,
        idle_timeout: Duration::from_secs(1),
        retry_delay: Duration::from_secs(2),
        start_timeout: None,
        backend: Backend::Commands { start: "up".into(), stop: "down".into() },
        setup: String::new(),
        program: None,
        worker_settings: String::new(),
    };
    let supply = Supply::of(&provisioner, "ann");
    let conf = ClusterConf {
        queues: vec![QueueConf::named("q"), QueueConf::named("p")],
        resources,
        provisioners: vec![provisioner],
        ..ClusterConf::default()
    };
    let offer = Offer { cpus: 4, ..Offer::default() };
    let join = |name: &str, folder| {
        let (name, incarnation, offer) =
            (name.into(), Incarnation { folder, boot: 6 }, offer.clone());
        Command::Join(WorkerJoin {
            name,
            session: 4,
            incarnation,
            offer,
            attempts: vec![],
            draining: false,
            unhealthy: None,
            release: "1".into(),
        })
    };
    let (first, second) =
        (Connection { host: "h".into(), number: 1 }, Connection { host: "g".into(), number: 2 });
    let (demand, attempt) = (DemandId { job: JobId(1), variant: 0 }, |index| AttemptId {
        job: JobId(1),
        index,
        number: 1,
        member: 0,
    });
    let ended = |index, code| {
        let bare = Outcome::bare(Ending::Finished, Timestamp(1 << 40));
        Report::Ended {
            attempt: attempt(index),
            outcome: Outcome { exit: Some(Exit::Code(code)), ..bare },
        }
    };
    let candidate = |name| Candidate::at(name, &format!("{name}:7")).unwrap();
    let (hosts, length) = (vec!["g".to_owned()], Duration::from_secs(99));
    vec![
        Command::Configure(Box::new(conf)),
        Command::Lead { name: "c".into() },
        join("h", 1),
        join("g", 2),
        submit(1, &[("array", "1-9"), ("retries", "1"), ("key", "k")]),
        submit(2, &[("after-ok", "1"), ("begin", "+1h")]),
        submit(3, &[("hold", ""), ("key", "l")]),
        Command::Decide(vec![Decision::Start { demand, host: "h".into(), count: 4 }]),
        Command::Reports {
            from: first.clone(),
            reports: vec![
                ended(1, 0),
                ended(2, 3),
                Report::Started { attempt: attempt(3), at: Timestamp(0) },
            ],
        },
        Command::Decide(vec![Decision::Prefetch { demand, host: "h".into(), count: 4 }]),
        control(JobVerb::Suspend, JobRef::element(JobId(1), 3)),
        control(JobVerb::CheckpointDone, JobRef::element(JobId(1), 3)),
        control(JobVerb::Cancel, JobRef::element(JobId(1), 4)),
        control(JobVerb::Cancel, JobId(3).into()),
        join("p", 3),
        submit(9, &[("tasks", "1:2"), ("time", "1h")]),
        Command::Decide(vec![Decision::StartParallel {
            demand: DemandId { job: JobId(PARALLEL), variant: 0 },
            placements: vec![("p".into(), 2)],
        }]),
        Command::ReserveSet(NewStep {
            job: JobId(PARALLEL).into(),
            key: 5,
            shape: StepShape::default(),
        }),
        Command::FinishSets(vec![StepId { job: JobId(PARALLEL), index: 0, number: 1 }]),
        control(
            JobVerb::Resize(Resize { size: Some(1), remove: vec![0, 1], generation: Some(0) }),
            JobId(PARALLEL).into(),
        ),
        Command::Offer { from: second.clone(), offer },
        Command::Hosts(HostControl::Change {
            hosts: hosts.clone(),
            verb: HostVerb::Close { reason: Some("why".into()) },
        }),
        Command::Hosts(HostControl::Reserve {
            name: "m".into(),
            hosts,
            users: vec![],
            start: When::In(length),
            length,
        }),
        Command::Queue(QueueControl { queue: "p".into(), verb: QueueVerb::Close }),
        Command::SetResource { name: "r".into(), host_group: None, count: 5 },
        Command::Disconnected(second.clone()),
        Command::Lost(second),
        Command::Member(MemberChange::Add(candidate("c1"))),
        Command::Member(MemberChange::Promote(1)),
        Command::Member(MemberChange::Describe(
            1,
            Profile { folder: 3, format: 1, release: "1".into() },
        )),
        Command::Member(MemberChange::Move(1, candidate("c2"))),
        Command::Member(MemberChange::Add(candidate("c3"))),
        Command::Member(MemberChange::Remove { name: "c3".into() }),
        Command::Trust(TrustChange::Appoint("a".into())),
        Command::Deed(Deed {
            by: "b".into(),
            action: "c".into(),
            command: Some(
                Command::Trust(TrustChange::Revoke(Revocation::User("d".into()), Timestamp(5)))
                    .into(),
            ),
        }),
        Command::Provision(ProvisionChange::Request { number: 1, supply: supply.clone() }),
        Command::Provision(ProvisionChange::Request { number: 2, supply }),
        Command::Provision(ProvisionChange::Started { host: "p-1".into() }),
        Command::Provision(ProvisionChange::Stop {
            host: "p-2".into(),
            failure: Some("why".into()),
        }),
        Command::Provision(ProvisionChange::Release { host: "p-2".into() }),
        Command::Provision(ProvisionChange::Retire { host: "p-1".into() }),
        Command::Hooked { event: 3 },
        Command::Tick,
        Command::Evict { count: 0 },
        Command::ExpireKeys { sessions_before: Timestamp(1), named_before: Timestamp(2) },
    ]
}

#[test]
fn format_1_keeps_its_bytes() {
    let mut state = State::new(Stored::default(), tokens());
    let mut lines = Vec::new();
    for (at, command) in (1000..).zip(commands()) {
        let record = Record { at: Timestamp(at), command };
        let sealed = seal(&record);
        lines.push(line(&record.command, &sealed));
        let (receipt, effects) = state.apply(unseal(&sealed).unwrap());
        receipt.unwrap();
        lines.extend(effects.archive.iter().filter_map(|archived| match archived {
            Archived::Attempt(_, attempt) => Some(line(attempt, &seal(attempt))),
            Archived::Job(job, _) => Some(line(job, &seal(job))),
            Archived::Event(_) => None,
        }));
    }
    lines.push(line(&state.stored, &seal(&(Position { index: 30, term: 2 }, &state.stored))));
    compare(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/state/tests/format-1.txt"), &lines);
}
