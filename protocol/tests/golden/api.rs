//! The messages of API servers, tokens, metrics and usage.

use xce_model::metrics::*;

use super::*;

pub fn requests() -> Vec<Request> {
    let period = UsageQuery { since: Timestamp(1), until: Timestamp(2), from: Some(ELEMENT) };
    let queries =
        [Query::Claims, Query::Apiservers, Query::Metrics, Query::HostShare, Query::Usage(period)];
    let others = [
        Request::Forward(Forward::new(Bearer(s("t")), &Request::Get(Query::Queues))),
        Request::Get(Query::LiveUsage { job: ELEMENT, member: Some(2) }),
        Request::Join(Join::Apiserver { url: s("u") }),
        Request::Access(Access::Token { name: Some(s("n")), admin: true, life: seconds(3) }),
    ];
    queries.map(Request::Get).into_iter().chain(others).collect()
}

pub fn answers() -> Vec<Answer> {
    let (issued_at, expires_at) = (Timestamp(3), Timestamp(4));
    let claims = Claims {
        id: CredentialId { random: 2, ..trust::CREDENTIAL },
        issuer: trust::CREDENTIAL,
        user: s("u"),
        admin: true,
        issued_at,
        expires_at,
    };
    let [commit, scheduling, event_loop, waits] = [1, 2, 3, 4].map(|count| {
        let mut histogram = Histogram::default();
        histogram.record(seconds(count));
        histogram
    });
    let queues = BTreeMap::from([(s("q"), QueueMetrics { waits, ended: Counts::default() })]);
    let slots = HostShare {
        host: s("h"),
        job: JOB,
        name: "n".into(),
        user: s("u"),
        cpus: 2,
        gpus: Gpus(3),
    };
    let spender = UsageKey { user: s("u"), queue: s("q"), account: Some("a".into()) };
    let spent = UsageTotals {
        attempts: 1,
        cpus: 2.0,
        gpus: 3.0,
        cpus_measured: 4.0,
        cpus_used: 5.0,
        mem_measured: 6.0,
        mem_used: 7.0,
    };
    let replies = [
        Reply::Token(Bearer(s("t")), claims.clone()),
        Reply::Claims(claims),
        Reply::Apiservers(vec![s("u")]),
        Reply::Metrics(Box::new(Metrics { commit, scheduling, event_loop, queues })),
        Reply::LiveUsage(LiveUsage { run_time: seconds(1), cpu_time: seconds(2), mem: Size(3) }),
        Reply::HostShare(vec![slots]),
        Reply::Usage { rows: vec![(spender, spent)], next: Some(ELEMENT) },
    ];
    replies.map(Ok).into()
}
