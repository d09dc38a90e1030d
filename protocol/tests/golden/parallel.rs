//! One of everything that parallel jobs and their tasks add.

use super::*;

const TASK_SET: StepId = StepId { job: JOB, index: 3, number: 4 };

fn roster() -> Roster {
    Roster {
        generation: 1,
        members: vec![Member { id: 2, host: s("h"), address: s("a"), slots: 3 }],
    }
}

pub fn membership() -> Membership {
    Membership {
        slots: 2,
        runs_command: true,
        rank: 3,
        size: 4,
        generation: 5,
        roster: roster().into(),
    }
}

pub fn member_info() -> MemberInfo {
    let (exit, reason) = (Some(Exit::Code(5)), Some(Reason::new("code", "text")));
    MemberInfo {
        cpus: 11,
        started_at: Timestamp(12),
        run_time: Some(seconds(13)),
        id: 1,
        host: s("h"),
        rank: 2,
        generation: 3,
        slots: 4,
        gpus: vec![s("0")],
        exit,
        reason,
    }
}

fn puts() -> Puts {
    vec![(s("k"), "v".into())]
}

fn errands() -> [StepRequest; 8] {
    let program = TaskProgram {
        command: Words::new(["a"]).unwrap(),
        variables: Words::new(["A=1"]).unwrap(),
        cwd: "/c".into(),
        input: TaskInput::Rank(1),
        outputs: [None, Some(Sink::Discard)],
    };
    let launch = TaskLaunch {
        program: program.into(),
        size: 9,
        first_rank: 8,
        slots: vec![7],
        sharing: Sharing::Launcher,
        node: 6,
        first_local_rank: 5,
        local_size: 4,
        mapping: Some(s("m")),
    };
    [
        StepRequest::Launch(launch.into()),
        StepRequest::Read { from: 1 },
        StepRequest::Signal { serial: 1, signal: Signal(2) },
        StepRequest::Stop,
        StepRequest::Input { offset: 1, bytes: "in".into() },
        StepRequest::EndInput,
        StepRequest::Release { round: 2, puts: puts().into() },
        StepRequest::Measure,
    ]
}

pub fn requests() -> Vec<Request> {
    let shape = StepShape {
        tasks: Some(4),
        nodes: Some(2),
        tasks_per_node: Some(3),
        hosts: vec![s("h")],
        sharing: Sharing::Overlap,
        generation: Some(5),
        now: false,
    };
    let own = [
        RunTasks::Reserve(NewStep { job: ELEMENT, key: 6, shape: shape.clone() }),
        RunTasks::Reserve(NewStep {
            job: ELEMENT,
            key: 6,
            shape: StepShape { sharing: Sharing::Part(500), ..shape },
        }),
        RunTasks::Attend(TASK_SET),
        RunTasks::Finish(TASK_SET),
    ];
    let errands =
        errands().map(|errand| RunTasks::StepRequest { set: TASK_SET, member: 5, errand });
    own.into_iter().chain(errands).map(Request::RunTasks).collect()
}

pub fn answers() -> Vec<Answer> {
    let news = vec![
        TaskReport::Started { rank: 1, pid: 2 },
        TaskReport::Failed { rank: 1, cause: s("c") },
        TaskReport::Output { rank: 2, stream: Stream::Stderr, bytes: "o".into() },
        TaskReport::Ended { rank: 1, exit: Exit::Code(2) },
        TaskReport::Aborted { rank: 1, code: 2 },
        TaskReport::Barrier { puts: puts() },
    ];
    let plan = StepPlacement {
        id: TASK_SET,
        shares: vec![StepMember { member: 1, host: s("h"), slots: vec![2] }],
    };
    [Reply::Members(Some(roster())), Reply::TaskSet(plan), Reply::Tasks(news)].map(Ok).into()
}

pub fn orders() -> Vec<Order> {
    vec![
        Order::Roster { attempts: vec![ATTEMPT], roster: roster().into() },
        Order::StepRequest { relay: 1, attempt: ATTEMPT, set: 2, errand: StepRequest::Stop },
        Order::Sets { attempt: ATTEMPT, made: 3, live: vec![2] },
    ]
}
