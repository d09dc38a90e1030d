//! The workers to ask for, at moments too brief for a test of the real programs to catch.

use std::time::Duration;

use xce_model::cluster::{ClusterConf, QueueConf};
use xce_model::host::Offer;
use xce_model::provision::{Backend, ProvisionerConf};
use xce_model::resources::{ResourceRequest, Resources};
use xce_model::shape::Shape;

use crate::conf;
use crate::site::Site;

#[test]
fn a_worker_that_has_joined_and_awaits_its_first_job_is_not_asked_for_again() {
    let (offer, minute) = (Offer { cpus: 2, ..Offer::default() }, Duration::from_secs(60));
    let provisioners = vec![ProvisionerConf {
        name: "cloud".into(),
        users: Vec::new(),
        max_workers: 9,
        max_workers_per_user: 9,
        offer: offer.clone(),
        time: None,
        idle_timeout: minute,
        retry_delay: minute,
        start_timeout: None,
        backend: Backend::Commands { start: String::new(), stop: String::new() },
        setup: String::new(),
        program: None,
        worker_settings: String::new(),
    }];
    let mut site =
        Site::new(ClusterConf { provisioners, ..conf(vec![QueueConf::default()]) }, &[offer]);
    let per_task = Resources { cpus: 1, ..Resources::default() };
    let request = ResourceRequest { per_task, ..ResourceRequest::default() };
    let shape = Shape { user: "u".into(), queue: "q0".into(), request, ..Shape::default() };
    let wanted =
        |site: &Site| site.scheduler.forecast(["n0".to_owned()].iter(), |_, _| 9, site.now)["u"][0];

    site.submit(shape.clone(), 2, minute);
    assert_eq!(wanted(&site), 0);
    site.submit(shape, 3, minute);
    assert_eq!(wanted(&site), 2);
    site.settle();
    assert_eq!((site.running.len(), wanted(&site)), (2, 2));
}
