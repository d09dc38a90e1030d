//! The workers to ask for, at moments too brief for a test of the real programs to catch.

use std::time::Duration;

use xce_model::account::{AccountConf, Budget, Period};
use xce_model::cluster::{ClusterConf, QueueConf};
use xce_model::host::Offer;
use xce_model::provision::{Backend, ProvisionerConf};
use xce_model::resources::{ResourceRequest, Resources};
use xce_model::shape::Shape;
use xce_model::units::Hours;

use crate::conf;
use crate::site::Site;

const MINUTE: Duration = Duration::from_secs(60);

/// One provided worker of two CPUs, and the shape of a job that needs one CPU.
fn site(accounts: Vec<AccountConf>) -> (Site, Shape) {
    let offer = Offer { cpus: 2, ..Offer::default() };
    let provisioners = vec![ProvisionerConf {
        name: "cloud".into(),
        users: Vec::new(),
        max_workers: 9,
        max_workers_per_user: 9,
        offer: offer.clone(),
        time: None,
        idle_timeout: MINUTE,
        retry_delay: MINUTE,
        start_timeout: None,
        backend: Backend::Commands { start: String::new(), stop: String::new() },
        setup: String::new(),
        program: None,
        worker_settings: String::new(),
    }];
    let site = Site::new(
        ClusterConf { provisioners, accounts, ..conf(vec![QueueConf::default()]) },
        &[offer],
    );
    let per_task = Resources { cpus: 1, ..Resources::default() };
    let request = ResourceRequest { per_task, ..ResourceRequest::default() };
    let shape = Shape { user: "u".into(), queue: "q0".into(), request, ..Shape::default() };
    (site, shape)
}

fn wanted(site: &Site) -> u32 {
    site.scheduler.forecast(["n0".to_owned()].iter(), |_, _| 9, site.now)["u"][0]
}

#[test]
fn a_worker_that_has_joined_and_awaits_its_first_job_is_not_asked_for_again() {
    let (mut site, shape) = site(Vec::new());
    site.submit(shape.clone(), 2, MINUTE);
    assert_eq!(wanted(&site), 0);
    site.submit(shape, 3, MINUTE);
    assert_eq!(wanted(&site), 2);
    site.settle();
    assert_eq!((site.running.len(), wanted(&site)), (2, 2));
}

#[test]
fn no_worker_is_asked_for_or_kept_for_jobs_that_their_budget_cannot_pay() {
    for (hours, workers) in [(0, 0), (6, 2)] {
        let mut account = AccountConf::new("lab", 1);
        let cpu_hours = Some(Hours(60 * hours * MINUTE));
        account.budget = Some(Budget { cpu_hours, gpu_hours: None, period: Period::Year });
        let (mut site, shape) = site(vec![account]);
        site.submit(
            Shape { account: Some("lab".into()), time_limit: Some(60 * MINUTE), ..shape },
            100,
            MINUTE,
        );
        assert_eq!((wanted(&site), site.scheduler.is_spare("n0", site.now)), (workers, hours == 0));
    }
}
