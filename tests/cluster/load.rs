//! The history of the cluster's load.

use rustix::process::Signal;

use crate::harness::{Group, TRIO, gate, until_some};

#[test]
fn a_controller_that_was_off_has_the_load_of_that_time_once_it_leads() {
    let mut group = Group::start("");
    let _worker = group.worker("n1", "--cpus 4");
    let (_server, api) = group.apiserver("--listen 127.0.0.1:0");
    let (url, token) = (api.url, api.token);
    let absent = TRIO.into_iter().find(|name| *name != group.leader()).unwrap();
    group.stop(absent, Signal::KILL);
    let busy_step = |group: &Group| {
        let api = crate::harness::Api { cluster: group, url: url.clone(), token: token.clone() };
        let history = api.get("/v1/load?since=1h");
        assert_eq!(history["step"], 10);
        let mut means = history["means"].as_array().unwrap().iter();
        means.find(|it| it["cpus_used"] == 3 && it["pending"] == 4).cloned()
    };

    let array = group.submit("-c 3 -a 1-5", &gate("never"));
    let seen = until_some("a sample is due", || busy_step(&group));
    assert_eq!((&seen["cpus"], &seen["running"]), (&4.into(), &1.into()));
    group.ok(&format!("cancel {array}"));
    group.launch(absent);
    group.wait_until_level(3);
    group.ok(&format!("controller lead {absent}"));
    assert_eq!(busy_step(&group), Some(seen.clone()));

    for name in TRIO {
        group.stop(name, Signal::KILL);
    }
    for name in TRIO {
        group.launch(name);
    }
    group.wait_until_level(3);
    assert_eq!(busy_step(&group), Some(seen));
}
