//! One of everything that is sent to the controller.

use super::*;

fn reports() -> Vec<Report> {
    use Ending::*;
    let causes = [
        StopCause::Cancelled,
        StopCause::Requeued,
        StopCause::Preempted,
        StopCause::Drained,
        StopCause::WorkerStopped,
        StopCause::Superseded,
        StopCause::Resized,
        StopCause::JobOver,
    ];
    let endings = [
        Finished,
        TimeLimit,
        OutOfMemory,
        LaunchFailed(s("l")),
        PreExecFailed(s("p")),
        HostFault(s("h")),
        NotStarted,
        ShepherdDied,
        HostLost,
        Cached,
        BadOutput(s("b")),
    ];
    let ended = endings
        .into_iter()
        .chain(causes.map(Stopped))
        .map(|ending| Report::Ended { attempt: ATTEMPT, outcome: outcome(ending) });
    let others = [
        Report::Started { attempt: ATTEMPT, at: Timestamp(5) },
        Report::Returned { job: JOB, indexes: IndexSet::from([1, 5]) },
        Report::Suspended { attempt: ATTEMPT },
        Report::Resumed { attempt: ATTEMPT },
        Report::Fault { cause: "f".into() },
        Report::Health { failure: Some("h".into()) },
        Report::Draining,
        Report::Leaving,
    ];
    ended.chain(others).collect()
}

pub fn requests() -> Vec<Request> {
    let filter = Filter {
        jobs: vec![ELEMENT],
        all: true,
        states: JobState::ALL.into(),
        queue: Some(s("q")),
        user: Some(s("u")),
        name: Some("n".into()),
        elements: false,
        newest_first: true,
        search: Some("s".into()),
    };
    let queries = [
        Query::Jobs { filter, after: Some(JOB.into()), limit: 10 },
        Query::Job(ELEMENT),
        Query::Wait(ELEMENT),
        Query::Why(ELEMENT),
        Query::Hosts { after: Some(s("n1")) },
        Query::Queues,
        Query::Results { job: ELEMENT, after: Some(4) },
        Query::Resources,
        Query::Reservations,
        Query::Cluster,
        Query::Members { job: ELEMENT, since: Some(4) },
        Query::Events { after: Some(4), wait: true },
        Query::Changes { wait: true },
    ];
    let verbs = [
        JobVerb::Cancel,
        JobVerb::Hold,
        JobVerb::Release,
        JobVerb::Suspend,
        JobVerb::Resume,
        JobVerb::Requeue,
        JobVerb::Signal { signal: Signal(10), main_only: true },
        JobVerb::Checkpoint,
        JobVerb::Resize(Resize { size: Some(1), remove: vec![2], generation: Some(3) }),
        JobVerb::SignalTasks(Signal(12)),
        JobVerb::CheckpointDone,
        JobVerb::Update(spec().options),
    ];
    let (reason, labels) = (Some(s("why")), BTreeMap::from([(s("k"), None)]));
    let host_verbs = [
        HostVerb::Open,
        HostVerb::Close { reason: reason.clone() },
        HostVerb::Drain { reason },
        HostVerb::Label(labels),
        HostVerb::Remove,
    ];
    let reserve = HostControl::Reserve {
        name: s("r"),
        hosts: vec![s("h")],
        users: vec![s("u")],
        start: When::At(Timestamp(1)),
        length: seconds(2),
    };
    let queue_verbs =
        [QueueVerb::Open, QueueVerb::Close, QueueVerb::Activate, QueueVerb::Inactivate];
    let inputs = [
        InputData::Bytes { offset: 4, bytes: "in".into() },
        InputData::End,
        InputData::Resize(Terminal { rows: 1, columns: 2 }),
    ];
    let (incarnation, attempts) = (Incarnation { folder: 2, boot: 3 }, vec![ATTEMPT]);
    let join = WorkerJoin {
        name: s("n1"),
        session: 1,
        incarnation,
        offer: offer(),
        attempts,
        draining: true,
        unhealthy: Some(s("ill")),
        release: s("1"),
    };
    let decisions = vec![
        Decision::Start { demand: DEMAND, host: s("h"), count: 2 },
        Decision::Prefetch { demand: DEMAND, host: s("h"), count: 3 },
        Decision::RevokePrefetch { host: s("h") },
        Decision::Preempt { attempt: ATTEMPT, how: Preempt::Requeue },
        Decision::Resume { attempt: ATTEMPT },
        Decision::StartParallel { demand: DEMAND, placements: vec![(s("h"), 2)] },
        Decision::Grow { attempt: ATTEMPT, placements: vec![(s("h"), 2)] },
        Decision::Shrink { member: ATTEMPT },
    ];
    let mut requests = vec![
        Request::Hello(Hello { oldest_version: 1, newest_version: 2, token: Some(TOKEN) }),
        Request::Nop(()),
        Request::Join(Join::Worker(join)),
        Request::Join(Join::Scheduler { name: s("s") }),
        Request::JobSub(JobSub {
            key: KEY,
            environment: environment(),
            jobs: vec![spec()],
            dry_run: true,
        }),
        Request::Update(Update::Offer(offer())),
        Request::Update(Update::Resource { name: s("r"), host_group: Some(s("g")), count: 4 }),
        Request::HostControl(reserve),
        Request::HostControl(HostControl::Unreserve { name: s("r") }),
        Request::ClusterConf(Conf::Read),
        Request::ClusterConf(Conf::Reload),
        Request::Shutdown(()),
        Request::Output(ReadOutput {
            job: ELEMENT,
            attempt: Some(2),
            member: Some(3),
            cursor: [Some(1), None],
            wait: true,
        }),
        Request::Relay(Relay { relay: 6, result: Ok(Reply::Output(Some(output()))) }),
        Request::Withdraw(5),
        Request::Raft("letter".into()),
        Request::Backup(4),
        Request::ControllerControl(ControllerControl::Add(Candidate::at("c", "h:1").unwrap())),
        Request::ControllerControl(ControllerControl::Remove { name: s("c") }),
        Request::ControllerControl(ControllerControl::Lead { name: s("c") }),
        Request::JobDispatch(decisions),
        Request::SetPReason(vec![(JOB, Reason::new("code", "text").into())]),
        Request::ClrPReason(vec![JOB]),
    ];
    requests.extend(queries.map(Request::Get));
    requests.extend(verbs.map(|verb| {
        Request::JobControl(JobControl {
            key: KEY,
            verb,
            jobs: vec![ELEMENT],
            only_states: vec![JobState::Held],
        })
    }));
    requests.extend(
        host_verbs
            .map(|verb| Request::HostControl(HostControl::Change { hosts: vec![s("h")], verb })),
    );
    requests.extend(
        queue_verbs.map(|verb| Request::QueueControl(QueueControl { queue: s("q"), verb })),
    );
    requests.extend(inputs.map(|data| Request::Input(Input { job: JOB, data })));
    requests.extend(Role::ALL.map(|role| {
        Request::Access(Access::Issue {
            role,
            name: Some(s("n")),
            admin: true,
            user: Some(s("u")),
            login: false,
            life: Some(seconds(3)),
        })
    }));
    requests.extend(reports().into_iter().map(|report| Request::Notify(vec![report])));
    requests
}
