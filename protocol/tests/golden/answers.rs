//! One of everything that the controller sends.

use xce_model::provision::{Backend, ProvisionerConf};

use super::*;

fn conf() -> ClusterConf {
    let queue = QueueConf {
        name: s("q"),
        priority: -1,
        policy: Policy::Responsive,
        max_wait: Some(Span(seconds(1))),
        placement: Placement::Spread,
        largest_first: true,
        fair_share: false,
        preempt: Some(Preempt::Suspend),
        users: vec![s("u")],
        hosts: vec![s("h")],
        default_time: Some(Span(seconds(2))),
        default_mem: Some(Size(3)),
        max_time: Some(Span(seconds(4))),
        max_mem: Some(Size(5)),
        max_cpus: Some(6),
        max_gpus: Some(Gpus(7)),
        max_running: Some(8),
        max_running_per_user: Some(9),
        max_running_per_group: Some(10),
        pre_exec: Some(s("pre")),
        post_exec: Some(s("post")),
    };
    let backend = [
        Backend::Slurm {
            options: vec![s("-p")],
            log_dir: Some(s("/l")),
            check_interval: seconds(1),
        },
        Backend::Commands { start: s("up"), stop: s("down") },
    ];
    let provisioner = |backend| ProvisionerConf {
        name: s("p"),
        users: vec![s("u")],
        max_workers: 2,
        max_workers_per_user: 1,
        offer: offer(),
        time: Some(seconds(2)),
        idle_timeout: seconds(3),
        retry_delay: seconds(4),
        start_timeout: Some(seconds(5)),
        backend,
        setup: s("setup"),
        program: Some(s("/w")),
        worker_settings: s("cpus = 1"),
    };
    let group = |name| vec![GroupConf { name: s(name), members: vec![s("m")] }];
    ClusterConf {
        timing: Timing::default(),
        candidates: vec![Candidate { name: s("c"), host: s("h"), port: 1 }],
        queues: vec![queue],
        resources: vec![ResourceConf { name: s("r"), count: 2, host_group: Some(s("g")) }],
        containers: Runtime::ALL.into(),
        user_groups: group("users"),
        host_groups: group("hosts"),
        fair_share: FairShareConf {
            half_life: Span(seconds(9)),
            shares: BTreeMap::from([(s("u"), 2)]),
        },
        history: HistoryConf { max_age: Span(seconds(10)), max_jobs: 11 },
        users: xce_model::users::UsersConf {
            root_jobs: true,
            max_priority: 12,
            max_connections: 13,
            max_request_rate: 14,
            max_pending_jobs: 15,
            max_pending_size: Size(16),
            idle_timeout: Span(seconds(17)),
            credential_lifetime: Span(seconds(18)),
        },
        provisioners: backend.map(provisioner).into(),
        hooks: HooksConf {
            on_submit: Some(s("a")),
            on_job_end: Some(s("b")),
            on_host_change: Some(s("c")),
            timeout: seconds(19),
        },
    }
}

fn reservation() -> Reservation {
    Reservation {
        name: s("r"),
        hosts: vec![s("h")],
        users: vec![s("u")],
        start: Timestamp(1),
        end: Timestamp(2),
    }
}

fn changes() -> Vec<Change> {
    let need = Resources {
        cpus: 1,
        mem: Size(2),
        disk: Size(3),
        gpus: Gpus(4),
        resources: vec![(s("r"), 5)],
    };
    let shape = Arc::new(Shape {
        user: s("u"),
        queue: s("q"),
        priority: 6,
        need: need.clone(),
        task_type: Some(s("t")),
        requirements: vec![Requirement { label: s("k"), values: vec![s("v")], negated: true }],
        exclusive: true,
        time_limit: Some(seconds(7)),
        avoid: Some(s("h")),
        requeueable: false,
        layout: Some(Layout::ElasticHosts { min: 1, max: 2, tasks_each: 3 }),
    });
    let grant = Grant { need, devices: vec![s("0")] };
    let (attempt, since, activity) = (ATTEMPT, Timestamp(8), Activity::Preempted);
    vec![
        Change::Conf(Arc::new(conf())),
        Change::ElasticBounds {
            attempt,
            bounds: Some(ElasticBounds {
                shape: shape.clone(),
                missing: 1,
                is_owed: false,
                room: 2,
                surplus: 3,
            }),
        },
        Change::InactiveQueues(vec![s("q")]),
        Change::Reservations(vec![reservation()]),
        Change::Host {
            name: s("h"),
            offer: Arc::new(offer()),
            state: HostState::Draining,
            connected: true,
        },
        Change::HostRemoved(s("h")),
        Change::Demand(Demand {
            id: DEMAND,
            shape: shape.clone(),
            count: 2,
            submitted_at: since,
            pace: Some(seconds(1)),
        }),
        Change::DemandRemoved(DEMAND),
        Change::Allocated(Allocation {
            attempt,
            host: s("h"),
            shape: shape.clone(),
            grant,
            since,
            activity,
        }),
        Change::Released { host: s("h"), attempt },
        Change::PrefetchQueue {
            host: s("h"),
            backlog: Some(PrefetchQueue { shape, count: 2, first: JOB, recalled: true }),
        },
        Change::Usage {
            user: s("u"),
            usage: Usage { cpu_seconds: 1.5, at: since, recent_runs: vec![seconds(2)] },
        },
    ]
}

fn events() -> Vec<Event> {
    let (job, reason) = (ELEMENT, Reason::new("code", "text"));
    let kinds = [
        EventKind::Submitted { job, user: s("u"), queue: s("q") },
        EventKind::Started { job, attempt: 2, host: s("h") },
        EventKind::Ended {
            job,
            state: JobState::Failed,
            exit: Some(Exit::Code(1)),
            reason: reason.clone(),
        },
        EventKind::Requeued { job, reason },
        EventKind::Held { job },
        EventKind::Released { job },
        EventKind::Suspended { job },
        EventKind::Resumed { job },
        EventKind::Updated { job },
        EventKind::Checkpointed { job },
        EventKind::Host { name: s("h"), state: HostState::Closed, reason: Some(s("why")) },
        EventKind::Queue { name: s("q"), open: true, active: false },
        EventKind::Configured,
        EventKind::Resized { job, generation: 4, size: 5, kept: 6 },
        EventKind::Leader { name: s("c") },
    ];
    kinds.map(|kind| Event { sequence: 1, at: Timestamp(2), kind }).into()
}

fn job_detail(counts: Counts) -> JobDetail {
    let reason = Some(Reason::new("code", "text"));
    let info = JobInfo {
        id: JOB,
        index: Some(3),
        name: "n".into(),
        user: s("u"),
        queue: s("q"),
        state: JobState::Done,
        exit: Some(Exit::Code(1)),
        reason: reason.clone(),
        attempt: 2,
        hosts: vec![s("h")],
        submitted_at: Timestamp(4),
        started_at: Some(Timestamp(5)),
        ended_at: Some(Timestamp(6)),
        counts: Some(counts),
        cpus: 7,
        mem: Some(Size(8)),
        gpus: Gpus(9),
        time_limit: Some(seconds(10)),
        priority: 11,
        post_exec: Some(Exit::Code(13)),
        spooled: 14,
        step: Some(FlowStepInfo {
            flow: FlowId { first: JOB, steps: 15 },
            flow_name: "f".into(),
            after: vec![JOB],
        }),
    };
    let (host, mem, gpus, outcome) =
        (s("h"), Some(Size(5)), vec![s("0")], Some(outcome(Ending::Finished)));
    JobDetail {
        info,
        spec: Some(spec()),
        output: Some([
            Destination::File { path: "/p".into(), shared: true },
            Destination::WithStdout,
        ]),
        checkpoint_dir: Some("/c".into()),
        checkpoints: Some(Checkpoints { count: 1, last_at: Timestamp(2) }),
        attempts: vec![AttemptInfo {
            index: Some(3),
            number: 2,
            host,
            cpus: 4,
            mem,
            gpus,
            started_at: Timestamp(6),
            outcome,
            reason,
            members: vec![parallel::member_info()],
        }],
    }
}

pub fn answers() -> Vec<Answer> {
    let mut counts = Counts::default();
    (1..).zip(JobState::ALL).for_each(|(count, state)| counts[state] = count);
    let (detail, fault) = (job_detail(counts), FaultKind::Conflict.because("no"));
    let facts =
        [Fact::Number(1), Fact::Text(s("t")), Fact::Jobs(vec![JOB]), Fact::Time(Timestamp(2))]
            .map(|fact| (s("f"), fact));
    let explanation = Explanation {
        reason: Reason::new("code", "text"),
        facts: facts.into(),
        expected_start: Some(Timestamp(3)),
    };
    let host = HostInfo {
        name: s("h"),
        state: HostState::Unavail,
        reason: Some(s("why")),
        since: Timestamp(1),
        offer: offer(),
        cpus_used: 2,
        mem_used: Size(3),
        disk_used: Size(4),
        gpus_used: Gpus(5),
        resources_used: BTreeMap::from([(s("r"), 6)]),
        jobs: 7,
        version: s("v"),
    };
    let cluster = ClusterInfo {
        id: s("i"),
        version: s("v"),
        leader: s("l"),
        term: 1,
        candidates: vec![CandidateInfo {
            name: s("n"),
            address: s("a"),
            role: s("r"),
            lag: 2,
            version: Some(s("v")),
        }],
        timing: Timing::default(),
        scheduler: Some(s("s")),
        hosts: 3,
        hosts_ok: 4,
        cpus: 5,
        cpus_used: 6,
        counts,
    };
    let fence = Fence { cluster: 1, epoch: 2, term: 3 };
    let replies = [
        Reply::Done,
        Reply::Results {
            rows: vec![CallResult { index: Some(1), code: 2, bytes: "r".into() }],
            next: Some(3),
        },
        Reply::Hello(Greeting {
            version: 1,
            role: Role::Job,
            name: s("u"),
            admin: false,
            timing: Timing::default(),
        }),
        Reply::Welcome(Welcome { fence, job_certificate: s("c"), job_key: s("k") }),
        Reply::Submitted(Submitted { ids: vec![JOB], warnings: vec![s("w")] }),
        Reply::DryRun(Ok(vec![s("h")])),
        Reply::Jobs { rows: vec![detail.info.clone()], next: Some(ELEMENT) },
        Reply::Ended(Box::new(detail.info.clone())),
        Reply::Job(Box::new(detail)),
        Reply::Why { state: JobState::Pending, explanation },
        Reply::Hosts { rows: vec![host], more: true },
        Reply::Queues(vec![QueueInfo {
            conf: conf().queues.remove(0),
            open: true,
            active: false,
            counts,
        }]),
        Reply::Resources(vec![ResourceInfo {
            conf: conf().resources.remove(0),
            used: 1,
            holders: vec![JOB],
        }]),
        Reply::Reservations(vec![reservation()]),
        Reply::Cluster(Box::new(cluster)),
        Reply::Events { events: events(), cursor: 1, newest: 2 },
        Reply::Controlled(Controlled { affected: 1, refused: vec![(ELEMENT, fault.clone())] }),
        Reply::Conf(Box::new(conf())),
        Reply::Output(Some(output())),
        Reply::AccessFile(s("a")),
        Reply::Controllers(vec![s("a")]),
        Reply::Redirect(Redirect { leader: Some(s("a")), why: s("w") }),
        Reply::Backup { bytes: "b".into(), size: 3 },
        Reply::Changes { changes: changes(), more: true },
        Reply::Decided(vec![(1, fault)]),
    ];
    use FaultKind::*;
    let kinds = [
        Invalid,
        Denied,
        NotFound,
        Conflict,
        Unsupported,
        Again,
        HostAway,
        CannotStart,
        Withdrawn,
        Internal,
        NoSpace,
    ];
    replies.into_iter().map(Ok).chain(kinds.map(|kind| Err(kind.because("no")))).collect()
}

pub fn orders() -> Vec<Order> {
    let plan = Arc::new(JobLaunch {
        job: JOB,
        user: s("u"),
        queue: s("q"),
        spec: Arc::new(spec()),
        environment: Arc::new(environment()),
        token: TOKEN,
        queue_pre_exec: Some(s("pre")),
        queue_post_exec: Some(s("post")),
    });
    let grant = Assignment {
        cpus: 1,
        mem: Some(Size(2)),
        gpus: vec![s("0")],
        time_limit: Some(seconds(3)),
        membership: Some(parallel::membership().into()),
    };
    let source = OutputSource {
        attempt: ATTEMPT,
        user: s("u"),
        streams: [Destination::Client, Destination::Discard],
    };
    let actions = [
        Action::Stop(StopCause::Cancelled),
        Action::Suspend,
        Action::Resume,
        Action::Signal { signal: Signal(10), main_only: false },
        Action::Checkpoint,
        Action::SignalTasks(Signal(12)),
        Action::CheckpointDone,
        Action::SetTimeLimit(seconds(4)),
    ];
    let orders = [
        Order::Start { plan: plan.clone(), attempts: vec![(ATTEMPT, grant.clone())] },
        Order::Prefetch { plan, grant, indexes: IndexSet::from([1, 5]) },
        Order::RevokePrefetch,
        Order::Drain(true),
        Order::Timing(Timing::default()),
        Order::Read { relay: 1, source, cursor: [None, Some(2)], wait: true },
        Order::Write { relay: 1, attempt: ATTEMPT, data: InputData::End },
        Order::Abandon { relay: 1 },
    ];
    orders
        .into_iter()
        .chain(actions.map(|action| Order::Act { attempts: vec![ATTEMPT], action }))
        .collect()
}
