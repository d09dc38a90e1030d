//! One parallel job over all of a crowd's hosts, with one task on each.

use std::sync::atomic::Ordering::Relaxed;

use xce_model::JobId;
use xce_model::host::Offer;
use xce_model::signal::Signal;
use xceclient::{TaskEvent, TaskSpec};

use crate::common::harness::{Cluster, until};
use crate::common::load::cpu_ms;
use crate::common::{client, seconds};
use crate::crowd::Crowd;
use crate::worker::Shared;

pub fn run(hosts: u32) {
    let cluster = Cluster::without_workers("");
    let offers =
        vec![
            Offer { cpus: 1, level: xce_protocol::codec::level::LEVEL, ..Offer::default() };
            hosts as usize
        ];
    let crowd = Crowd::offering(
        &cluster,
        offers,
        Shared { longest_micros: (1 << 50).into(), ..Shared::default() },
    );
    until("all have joined", || crowd.joined() == hosts);
    println!("A parallel job of {hosts} hosts: seconds, and the controller's µs for each host");
    let (pid, client, job) = (cluster.controller().pid(), client(&cluster), JobId(1).into());
    let measure = |what: &str, work: &mut dyn FnMut()| {
        let (before, time) = (cpu_ms(pid), seconds(work));
        println!("  {what:<36}{time:>6.2}{:>8.0}", 1e3 * (cpu_ms(pid) - before) / f64::from(hosts));
    };
    measure("starting it", &mut || {
        cluster.submit(&format!("--nodes {hosts}"), "none");
        until("all members run", || crowd.started.load(Relaxed) == u64::from(hosts));
    });
    measure("starting and ending its tasks", &mut || {
        let spec =
            TaskSpec { environment: Some(Default::default()), ..TaskSpec::new(["none"]).unwrap() };
        let (mut tasks, mut started) = (client.run_tasks(job, &spec).unwrap(), 0);
        while let Some(event) = tasks.next_event(None).unwrap() {
            started += u32::from(matches!(event, TaskEvent::Started { .. }));
            if started == hosts && matches!(event, TaskEvent::Started { .. }) {
                tasks.signal(Signal::KILL);
            }
        }
        assert_eq!((started, tasks.exit_status()), (hosts, 0));
    });
    measure("cancelling it", &mut || {
        cluster.ok("cancel 1");
        client.ended(job).wait().unwrap();
    });
    assert_eq!(crowd.tasks_run(), u64::from(hosts));
    assert_eq!(
        cluster.json("show 1")["attempts"][0]["members"].as_array().unwrap().len(),
        hosts as usize
    );
}
